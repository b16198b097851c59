"""Poses in a map: giving them to its keyframes, and finding an image or a robot among them."""
