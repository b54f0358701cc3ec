"""A graph from `torch.compile`, as a module that stitch can capture."""
