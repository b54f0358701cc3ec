"""The generic loop-nest kernel."""
