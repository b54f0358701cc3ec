"""Buffers, the arena and the multi-stream schedule."""
