"""The order of each tensor in memory."""
