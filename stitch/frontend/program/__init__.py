"""Programs: a model with its example inputs, its state and its dynamic sizes."""
