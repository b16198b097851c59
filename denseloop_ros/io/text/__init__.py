"""Parsers for tables, trajectories and calibration files."""
