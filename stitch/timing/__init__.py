"""Times a call beside its baselines."""
