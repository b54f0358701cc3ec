"""From a graph to a plan, and from a plan to its source files."""
