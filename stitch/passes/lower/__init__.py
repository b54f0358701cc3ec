"""Passes that bring a graph into the forms that the kernels of a target take."""
