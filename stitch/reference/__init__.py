"""The IR's reference interpreter, in PyTorch."""
