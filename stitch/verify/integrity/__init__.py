"""Checks that a candidate's work and time are its own."""
