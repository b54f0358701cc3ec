"""Checks that do not rest on the end-to-end tolerance."""
