"""Symbolic integers for sizes and indices, and what follows from their ranges."""
