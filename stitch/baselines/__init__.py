"""The PyTorch baselines that a build is timed against. The manual and the reports call them peers."""
