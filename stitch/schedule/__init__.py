"""The Plan, and the layout, fusion and memory decisions that it holds."""
