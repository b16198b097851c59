"""Evaluation of a detector: scores against ground truth, and the HTML report."""
