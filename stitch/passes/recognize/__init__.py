"""Passes that find attention and recurrent layers in the simpler ops that a model wrote them with."""
