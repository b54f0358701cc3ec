"""Quantised models as plain tensors and plain maths, which is all that capture has to know."""
