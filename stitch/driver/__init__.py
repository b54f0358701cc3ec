"""The build driver: from a program to a verified folder."""
