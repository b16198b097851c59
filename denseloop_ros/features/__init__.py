"""Feature extraction: an image becomes a hash, cell descriptors and point descriptors."""
