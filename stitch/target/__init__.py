"""The GPU that a build is for: its features, limits and measured rates."""
