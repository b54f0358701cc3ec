"""Kernels that a model or a user has written: their files, where they fit, and their races."""
