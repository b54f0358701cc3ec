"""Probes a whole model for the form of its GELU, where there are no steps to probe.

16 bits hide the tanh form on a model's own activations. On [-4, -3] it is off by a tenth and more.
"""

from contextlib import suppress

from torch import Tensor

from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.verify import guards, structure
from stitch.verify.exact.contrasts import Contrasts
from stitch.verify.results import Check
from stitch.verify.trials import Undefined

# The GELU gives about 2⁻¹⁰ there, which a residual would drown.
MUTING, AMPLIFYING = 2.0**-8, 2.0**12


def check_tails(contrasts: Contrasts) -> Check | None:
    """Probes the first GELU and the last, where that is possible. Raises Stopped if the candidate fails."""
    gelus = [node for node in contrasts.graph.nodes if node.op == ops.Pointwise("gelu")]
    margins = []
    for node in {node.name: node for node in gelus[:1] + gelus[-1:]}.values():
        if changes := _into_the_tail(contrasts, node):
            with suppress(Undefined):
                values = contrasts.draw() | changes
                margins.append(contrasts.judge("probes", values, f"with {node.name} on [-4, -3]"))
    if not margins:
        return None
    return guards.noted("probes", "the GELU is right on [-4, -3]", margin=max(margins))


def _into_the_tail(contrasts: Contrasts, gelu: Node) -> dict[str, Tensor]:
    """New values for the input that the GELU reads, or for the bias before it, and for the weights around."""
    graph, weights = contrasts.graph, contrasts.weights.values

    def operands(node: Node) -> list[Node]:
        return [structure.behind_views(graph, name) for name in node.inputs]

    def scaled(nodes: list[Node], factor: float) -> dict[str, Tensor]:
        found = (x for node in nodes for x in operands(node) if x in contrasts.drawn)
        return {x.name: weights[x.name] * factor for x in found}

    (feeder,) = operands(gelu)
    addends = operands(feeder) if feeder.op == ops.Pointwise("add") else []
    if isinstance(feeder.op, ops.Input) and feeder.dtype.is_float and contrasts.draws.is_free(feeder):
        source, changes = feeder, {}
    elif (biases := [x for x in addends if x in contrasts.drawn]) and (changes := scaled(addends, MUTING)):
        source = biases[0]
    else:
        return {}
    users = [
        x
        for x, _ in structure.uses(graph, gelu.name)
        if isinstance(x.op, ops.MatmulLike | ops.ConvolutionLike)
    ]
    tail = contrasts.random.uniform(
        evaluate_shape(source.shape, contrasts.sizes), source.dtype.as_torch, -4, -3
    )
    return scaled(users, AMPLIFYING) | changes | {source.name: tail}
