"""Small models, and comparisons of their graphs with eager PyTorch."""

import torch
from torch import nn

from stitch.frontend.capture import capture
from stitch.frontend.check import fresh_draws, resized_inputs
from stitch.frontend.program.load import Program
from stitch.ir.validate import validate
from stitch.passes.manager import simplify
from stitch.reference import interpreter


class Function(nn.Module):
    """Runs `function(self, *args)`. Keyword arguments become attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)


def plain(function):
    return Function(lambda _, *args: function(*args))


def captured(model, *args, dynamic_shapes=None, **kwargs):
    model = model if isinstance(model, nn.Module) else plain(model)
    return capture(Program.from_module(model, args, kwargs, dynamic_shapes))


def sources_at(capture, sizes):
    draws = fresh_draws(capture.graph, sizes, torch.Generator(capture.program.device).manual_seed(0))
    return capture.weight_sources() | resized_inputs(capture, sizes) | draws


def assert_matches_eager(capture, sizes=None, **tolerances):
    """Compares the graph before and after the passes with the module, and returns the one after."""
    sizes = capture.graph.example_sizes | (sizes or {})
    sources = sources_at(capture, sizes)
    expected = capture.run_eager(sources)
    simple = simplify(capture.graph)
    validate(simple)
    labels = [*capture.signature.output.paths(), *capture.graph.mutations]
    for graph in (capture.graph, simple):
        results = interpreter.run(graph, sources, sizes)
        torch.testing.assert_close(
            {label: results[name] for label, name in zip(labels, graph.results, strict=True)},
            {label: expected[name] for label, name in zip(labels, capture.graph.results, strict=True)},
            equal_nan=True,
            **tolerances,
        )
    return simple


def nodes_of(graph, kind):
    return [node for node in graph.nodes if isinstance(node.op, kind)]
