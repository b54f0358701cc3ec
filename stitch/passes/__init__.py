"""Graph passes: pure functions from graph to graph that keep its meaning and its sources.

`pipeline.py` lists them, and `manager.py` runs them.
"""
