"""Runs a candidate, and gathers the evidence that a rubric scores."""
