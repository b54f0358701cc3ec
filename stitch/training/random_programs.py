"""Seeded random programs: pointwise graphs, alone or followed by a matmul, a norm or a reduction."""

import random
from collections.abc import Iterator

import torch
from torch.nn import functional as F

_UNARY = (
    "torch.tanh({})", "torch.sigmoid({})", "torch.relu({})", "torch.abs({})", "F.silu({})", "F.gelu({})",
    "torch.sqrt(torch.abs({}))", "torch.log1p(torch.abs({}))",
)  # fmt: skip
_WITH_A_CONSTANT = ("({} * {})", "({} + {})", "({} - {})", "({} / {})", "({1} - {0})")
_BINARY = (
    "({} + {})", "({} - {})", "({} * {})", "({} / (torch.abs({}) + 1))", "torch.maximum({}, {})",
    "torch.minimum({}, {})",
)  # fmt: skip
_CONSTANTS = (0.25, 0.5, 0.7, 1.5, 2, 2.5, 3, 4, 5, 6)
# Around the pointwise part, `{}`, of a program that is not only pointwise.
_SURROUNDINGS = (
    "{}", "({}).sum(-1)", "({}).softmax(-1)", "({}).amax(0)", "self.norm({})", "self.linear({})",
    "torch.relu(self.linear({})) + x",
)  # fmt: skip
_PROGRAM = """\
import torch
from torch.nn import functional as F


class Model(torch.nn.Module):
{constructor}    def forward(self, {names}):
        return {expression}


def get_inputs():
    return [torch.randn({rows}, {width}) for _ in range({count})]


def get_init_inputs():
    return []
"""
_CONSTRUCTOR = "    def __init__(self):\n        super().__init__()\n        self.{}\n\n"


def random_programs(seed: int, operations: tuple[int, int], elements: int, pointwise: bool) -> Iterator[str]:
    """Endless programs. `operations` bounds their pointwise ops; inputs have about `elements`."""
    rng = random.Random(seed)
    while True:
        names = ["x", "y", "z"][: rng.choice((1, 2, 2, 3))]
        expression = _expression(rng, names, rng.randint(*operations))
        width = rng.choice((32, 64, 128))
        whole = (rng.choice(_SURROUNDINGS) if not pointwise else "{}").format(expression)
        layers = {
            "norm": f"norm = torch.nn.LayerNorm({width})",
            "linear": f"linear = torch.nn.Linear({width}, {width})",
        }
        if _depends_on_all(expression, names):
            yield _PROGRAM.format(
                constructor="".join(
                    _CONSTRUCTOR.format(x) for name, x in layers.items() if f"self.{name}" in whole
                ),
                names=", ".join(names),
                expression=whole,
                rows=max(elements // width, 2),
                width=width,
                count=len(names),
            )


def _expression(rng: random.Random, names: list[str], operations: int) -> str:
    if operations == 0:
        return rng.choice(names)
    family = rng.choice((_UNARY, _WITH_A_CONSTANT, _BINARY))
    if family is _BINARY:
        on_the_left = rng.randint(0, operations - 1)
        operands = [_expression(rng, names, n) for n in (on_the_left, operations - 1 - on_the_left)]
        return rng.choice(family).format(*operands) if operands[0] != operands[1] else operands[0]
    return rng.choice(family).format(_expression(rng, names, operations - 1), rng.choice(_CONSTANTS))


def _depends_on_all(expression: str, names: list[str]) -> bool:
    """Whether every input moves the result.

    No wrong answer would fail for a constant, and an unused input makes a task of another kind.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = {name: torch.randn(64, generator=generator) for name in names}

    def result(**changes: torch.Tensor) -> torch.Tensor:
        return eval(expression, {"torch": torch, "F": F}, inputs | changes)

    moved = (result(**{name: inputs[name].flip(0)}) - result() for name in names)
    return expression not in names and all(float(change.abs().mean()) > 0.01 for change in moved)
