"""The judge's end of a worker."""
