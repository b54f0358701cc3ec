"""Autotuning: which kernel configs to try, and the races between them."""
