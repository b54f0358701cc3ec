"""A build's folder, and the formats of its files."""
