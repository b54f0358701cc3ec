"""Checks that a captured graph computes what the original module does.

This looks for a lost branch, update or alias, all of which are gross. Fine numerics are the Verifier's job.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from stitch.errors import ProgramError
from stitch.frontend.blame import blaming
from stitch.frontend.capture import Capture
from stitch.frontend.check_choices import RankedScores
from stitch.frontend.hidden_state import check_hidden_state
from stitch.frontend.program.state import Held
from stitch.ir import ops
from stitch.ir.boundaries import boundary_sizes
from stitch.ir.graph import Graph, Precision
from stitch.ir.precision import using_precision
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.ir.types import DType
from stitch.reference import chunked, native
from stitch.reference.chunked import Result
from stitch.reference.inputs import perturbed, resized
from stitch.reference.interpreter import device_of
from stitch.reference.quantizers import quantizers

# Float inputs are scaled by these in turn, so that a result kept from an earlier call shows.
_SCALES = (1.0, 0.5, 0.75)
_TOLERANCES = {DType.BFLOAT16: 2e-2, DType.FLOAT16: 3e-3, DType.FLOAT32: 1e-4, DType.FLOAT64: 1e-9}
# One value that gets another code moves the next layer's, until all the noise of quantising is drawn afresh.
_QUANTIZED_TOLERANCE = 5e-2
_SHARE_OF_TIES = 0.02
_SAMPLES = 16
_LARGEST_ROUNDING = 0.1
_LARGEST_BOUNDARY = 4096


def check_capture(capture: Capture, sizes_to_try: Sequence[Mapping[str, int]] = ()) -> None:
    """Compares the graph with the module at several sizes. Raises ProgramError on a difference.

    The cheapest size, and each that is in doubt, gets three consecutive calls. Any other gets one, and a
    second if the graph has state, which is then no longer the initial one.

    The low end of every range, the sizes where rounding and clamping change, and those that the capture has
    doubts about, are always among them.
    """
    graph = capture.graph
    lowest = {symbol.name: symbol.low for symbol in graph.symbols}
    boundaries = [s for s in boundary_sizes(graph, lowest) if math.prod(s.values()) <= _LARGEST_BOUNDARY]
    reasons = {_ordered(graph, sizes): "" for sizes in (*sizes_to_try, lowest, *boundaries)}
    reasons |= {_ordered(graph, d.sizes): f" The trace assumes {d.assumption}." for d in capture.doubts}
    cheapest = min(reasons, key=math.prod)
    # Python values carry over from one size to the next, as they would for the model's user.
    with capture.holding({}) as held, using_precision(Precision()):
        for values, reason in reasons.items():
            sizes = dict(zip(graph.example_sizes, values, strict=True))
            calls = len(_SCALES) if reason or values == cheapest else 1 + bool(graph.mutations)
            _check_calls(capture, held, sizes, _SCALES[:calls], reason)
    check_hidden_state(capture, list(resized_inputs(capture, lowest).values()))


def resized_inputs(capture: Capture, sizes: Mapping[str, int]) -> dict[str, Tensor]:
    """The example inputs, cut or repeated to other sizes, so that indices and masks stay valid."""
    pairs = zip(capture.graph.inputs, capture.inputs, strict=True)
    return {node.name: resized(x, evaluate_shape(node.shape, sizes)) for node, x in pairs}


def fresh_draws(graph: Graph, sizes: Mapping[str, int], generator: torch.Generator) -> dict[str, Tensor]:
    draws = {}
    for node in graph.draws:
        assert isinstance(node.op, ops.Random)
        sample = torch.rand if node.op.distribution == "uniform" else torch.randn
        shape = evaluate_shape(node.shape, sizes)
        draws[node.name] = sample(
            shape, generator=generator, dtype=node.dtype.as_torch, device=generator.device
        )
    return draws


def _ordered(graph: Graph, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes.get(symbol.name, symbol.example) for symbol in graph.symbols)


def _check_calls(
    capture: Capture, held: Mapping[str, Held], sizes: dict[str, int], scales: Sequence[float], reason: str
) -> None:
    """Calls the module once for each of `scales`, and compares each call with the graph."""
    graph, weights = capture.graph, capture.weight_sources()
    at = f" at {', '.join(f'{name} = {size}' for name, size in sizes.items())}" if sizes else ""
    narrow = (
        "If it cannot take these sizes, narrow the dynamic shapes. " if sizes != graph.example_sizes else ""
    )
    generator = torch.Generator(capture.program.device).manual_seed(0)
    examples = resized_inputs(capture, sizes)
    # Buffers are copied even where the graph leaves them alone: the module may not.
    state = [
        n.name for n in graph.weights if n.name in graph.mutations or getattr(n.op, "role", "") != "parameter"
    ]
    for name in held.keys() & state:
        held[name].install(weights[name].to(held[name].tensor.device, copy=True))
    rounding: dict[str, float] = {}
    for call, scale in enumerate(scales, 1):
        inputs = {name: _scaled(x, scale) for name, x in examples.items()}
        draws = fresh_draws(graph, sizes, generator)
        advice, ranked = f"{narrow}Make it run in plain PyTorch, call after call.", RankedScores(graph)
        with blaming(f"running forward(){at}", advice), ranked.watching():
            outputs, after = capture.call_module(held, {k: x.clone() for k, x in inputs.items()} | draws)
        watched = {name: after[name] for name in (*inputs, *state) if name in after}
        sources = weights | inputs | draws
        difference = _first_difference(graph, sources, sizes, outputs, watched, rounding)
        if difference and (given := ranked.given(sizes)):
            sources, outputs = sources | given.sources, [*outputs, *given.scores]
            difference = _first_difference(given.graph, sources, sizes, outputs, watched, {}) and difference
        if difference:
            raise ProgramError(
                f"The captured graph and the model differ on call {call}{at}: {difference}.{reason}",
                _advice(call, sizes == graph.example_sizes),
            )
        # Both go on from the module's state, so that rounding does not pile up.
        weights |= {name: watched[name].clone() for name in state if name in graph.mutations}
        del inputs, outputs, after, watched, sources


def _scaled(x: Tensor, scale: float) -> Tensor:
    if not x.is_floating_point():
        return x
    return x * scale if x.itemsize > 1 else (x.float() * scale).to(x.dtype)


def _advice(call: int, at_example: bool) -> str:
    if call > 1:
        return (
            "Keep state in tensors that exist before the first call. Python numbers and lists are baked in."
        )
    if not at_example:
        return "The model branches on a size. Remove the branch, or narrow the range to one side of it."
    return "Avoid what tracing cannot see: .data, NumPy, Python's random, and checks for being traced."


def _first_difference(
    graph: Graph,
    sources: Mapping[str, Tensor],
    sizes: Mapping[str, int],
    outputs: Sequence[Tensor],
    watched: Mapping[str, Tensor],
    rounding: dict[str, float],
) -> str:
    """How the graph's results differ from the module's `outputs` and `watched` tensors, if they do.

    `rounding` keeps the graph's own errors against float64 from one call at these sizes to the next.
    """
    expected = [
        (f"output {n}", name, x) for n, (name, x) in enumerate(zip(graph.outputs, outputs, strict=True))
    ]
    expected += [(f"{name} afterwards", graph.mutations.get(name, name), x) for name, x in watched.items()]
    for label, name, x in expected:
        if (shape := evaluate_shape(graph[name].shape, sizes)) != getattr(x, "shape", None):
            return f"{label} has the shape {list(shape)}, not {list(getattr(x, 'shape', []))}"
        if x.dtype != graph[name].dtype.as_torch:
            return f"{label} is a {graph[name].dtype}, not a {x.dtype}"

    def run(given: Mapping[str, Tensor], exact: bool) -> Mapping[str, Result]:
        with blaming("running its graph", "Narrow the dynamic shapes, or check the example's indices."):
            unchanged = {name: Result.of(x) for name, x in given.items()}
            return unchanged | (partial(chunked.run, exact=True) if exact else native.run)(
                graph, given, sizes
            )

    results = cache(partial(run, sources))

    @cache
    def errors_nearby(seed: int) -> dict[str, float]:
        nearby = perturbed(graph, sources, torch.Generator(device_of(sources)).manual_seed(seed))
        ours, exact = run(nearby, False), run(nearby, True)
        return {name: _error(ours[name], exact[name]) for _, name, _ in expected}

    def own_errors(name: str) -> Iterator[float]:
        """Samples of the graph's own error against float64. An amplified one can be small by luck."""
        own = _error(results(False)[name], results(True)[name])
        # An error as large as the result says nothing of another call's.
        rounding[name] = own if own < _LARGEST_ROUNDING else 0.0
        yield own
        yield from (
            errors_nearby(seed)[name] for seed in range(0 if chunked.has_huge(graph, sizes) else _SAMPLES)
        )

    floats = {node.dtype for node in graph.nodes if node.dtype.is_float and not node.dtype.is_fp8}
    tolerance = max((_TOLERANCES[dtype] for dtype in floats), default=0.0)
    if graph.analysis(quantizers):
        tolerance = _QUANTIZED_TOLERANCE
    for label, name, tensor in expected:
        ours = results(False)[name]
        eager = Result.of(tensor.to(ours.device))
        error = _error(ours, eager)
        if tensor.is_floating_point():
            # Well within what `_is_rounding` allows, so that a deep model needs float64 once a size.
            is_close = error <= tolerance + 3 * rounding.get(name, 0.0)
            if not is_close and not _is_rounding(eager, results(True)[name], own_errors(name), tolerance):
                return f"{label} is off by {error:.2g} of its magnitude"
        elif error and not (
            floats and _is_rounding(eager, results(True)[name], own_errors(name), _SHARE_OF_TIES)
        ):
            return f"{label} differs in {error:.0%} of its elements"
    return ""


def _is_rounding(eager: Result, exact: Result, own_errors: Iterable[float], tolerance: float) -> bool:
    """Whether eager is about as far from float64 as the graph's own results are, so rounding explains it."""
    # Where the true result cancels to zero, ours may be exact and eager's nothing but rounding.
    if eager.dtype.is_floating_point and 1000 * _largest(exact) <= _largest(eager) <= tolerance:
        return True
    error = _error(eager, exact)
    return any(error <= 10 * own + tolerance for own in own_errors)


def _largest(values: Result) -> Tensor:
    return torch.stack([piece.abs().max() for piece in values.pieces()]).max()


def _error(result: Result, reference: Result) -> float:
    """The relative RMS error, infinite if NaN or infinity differ. For integers, the share that differ."""
    if result.numel() == 0:
        return 0.0
    pairs = zip(result.pieces(), reference.pieces(), strict=True)
    if not reference.dtype.is_floating_point:
        return sum(int((ours != theirs).count_nonzero()) for ours, theirs in pairs) / reference.numel()
    if not result.is_recomputed and not reference.is_recomputed and result.whole().equal(reference.whole()):
        return 0.0
    difference = size = 0.0
    for ours, theirs in pairs:
        ours, theirs = ours.double(), theirs.double()
        alike = (ours == theirs) | (ours.isnan() & theirs.isnan())
        difference += float(
            (ours - theirs).nan_to_num(math.inf, math.inf, math.inf).masked_fill(alike, 0).square().sum()
        )
        size += float(theirs.nan_to_num(0, 0, 0).square().sum())
    return math.sqrt(difference / size) if size and difference < math.inf else math.inf if difference else 0.0
