"""Scans: cumulative sums, products and extremes."""
