"""Passes that find attention and recurrent layers where a model writes them out."""
