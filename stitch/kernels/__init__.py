"""The kernels, with a folder for each family."""
