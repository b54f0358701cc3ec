"""`torch.export`, and the ways around its traps."""
