"""Which values are materialised, and which share a step."""
