"""Exact simplifications, which every later pass relies on."""
