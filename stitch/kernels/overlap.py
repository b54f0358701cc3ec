"""How the cost models add up work that overlaps."""


def overlapped(*seconds: float, exponent: float) -> float:
    """A smooth maximum: parts overlap less well the closer their times are, and the lower the `exponent`."""
    return float(sum(x**exponent for x in seconds) ** (1 / exponent))
