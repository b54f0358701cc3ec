"""The baselines' names, as reports and files of results have them. Importing this imports no torch."""

EAGER, COMPILED = "eager", "torch.compile"
# The extras, which run only on request.
AUTOTUNED, FROZEN = "max-autotune", "freezing"
# It comes with FROZEN, for a model that has convolutions.
CHANNELS_LAST = "freezing + channels-last"


def in_graph(name: str) -> str:
    """The name of the baseline that replays `name` as a CUDA graph."""
    return f"{name} + CUDA graph"
