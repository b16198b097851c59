"""Output files: the check that protects existing files, atomic writes, and partial results."""
