"""Test inputs and weights."""
