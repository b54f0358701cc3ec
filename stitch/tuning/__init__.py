"""Autotuning: which strategies to try, and the races between them."""
