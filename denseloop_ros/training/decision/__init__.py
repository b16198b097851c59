"""Fits the `DecisionModel` to streams with ground truth. It needs NumPy only."""
