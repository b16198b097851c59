"""Decoders for image files and image messages."""
