"""The rewrites that are the Planner's own, as they depend on its choices or on the kernels that it has."""
