"""Kernels that carry a state along sequences: linear attention and short convolutions."""
