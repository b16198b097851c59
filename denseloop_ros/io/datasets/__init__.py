"""Directories of images, plain or in the layout of a public data set."""
