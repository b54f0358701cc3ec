"""The Planner, the Coder and the Verifier, and the graph that joins them."""
