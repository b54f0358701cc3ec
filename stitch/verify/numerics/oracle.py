"""The references for a whole graph or for one step, and the comparison of a candidate's results with them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stitch.ir.choices import discrete_choices
from stitch.ir.graph import Graph
from stitch.reference import chunked
from stitch.reference.chunked import Result
from stitch.reference.grouped import read_in_part
from stitch.reference.inputs import perturbed
from stitch.reference.interpreter import Tf32Grid, explicit_roundings
from stitch.reference.quantizers import Unrounded, quantizers, tipped, unrounded
from stitch.runtime.weight_files import values_of
from stitch.timing.clock import synchronize
from stitch.verify import structure
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.numerics import codes
from stitch.verify.numerics.ties import tied
from stitch.verify.numerics.tolerance import Finding, ReferenceSample, Tolerance, judge_integers
from stitch.workers.gpu_lock import GpuLock

NamedTensors = Mapping[str, Tensor]

TINY_RESULT = 64
RESAMPLES = 4
TF32_GRIDS, TF32_ROUNDS = 8, 4
# Every grid's result is held at once.
MOST_ELEMENTS_ON_GRIDS = 1 << 22
# An explicit rounding may tip at some 3% of its elements. To leave it out errs 1.7 times as much.
TIPPED_WEIGHT = 0.2
# Softmax weights in FP8 err by a steady 3%. At full weight, zeros would miss the bound less than tenfold.
FP8_SOFTMAX_WEIGHT = 0.7


@dataclass(frozen=True)
class Expected:
    """What a call on `values` should give. The first sample of each node is eager's.

    `values` may include discrete choices, which the references then take as made. `redraw` gives the inputs
    and the random draws among them once more.
    """

    values: NamedTensors
    sizes: Mapping[str, int]
    exact: dict[str, Result]
    samples: dict[str, list[ReferenceSample]]
    redraw: Callable[[], NamedTensors] | None = None

    @property
    def is_finite(self) -> bool:
        eager = map(self.eager, self.samples)
        floats = [x for x in (*self.exact.values(), *eager) if x.dtype.is_floating_point]
        # A finite sum can only come from finite terms, and takes one pass and one wait for the device.
        total = sum(
            piece.sum(dtype=torch.promote_types(piece.dtype, torch.float32)) for piece in _pieces(floats)
        )
        return math.isfinite(total) or all(bool(piece.isfinite().all()) for piece in _pieces(floats))

    @property
    def is_recomputed(self) -> bool:
        return any(x.is_recomputed for x in self.exact.values())

    def eager(self, name: str) -> Result:
        return self.samples[name][0].values


# A call's references, and the candidate's results by label.
ObservedCall = tuple[Expected, NamedTensors]


@dataclass(frozen=True)
class Judgement:
    """The worst result of some calls, and the call that gave it.

    `tolerances` are those of the last call's float results, by label.
    """

    label: str
    finding: Finding
    call: Expected
    tolerances: dict[str, Tolerance]


@dataclass(frozen=True)
class Oracle:
    """Computes the `results`, each a label and its node, through `nodes`.

    `eager` is the original module where there is one. Otherwise the nodes run in their own types. It yields
    its share of `lock` before each pass over the nodes. `noise` is a relative error that every bound allows.
    """

    graph: Graph
    nodes: Sequence[str]
    results: Mapping[str, str]
    random: Randomness
    eager: Callable[[NamedTensors], NamedTensors] | None = None
    lock: GpuLock = field(default_factory=GpuLock)
    noise: float = 0.0

    @cached_property
    def choices(self) -> list[str]:
        nodes = set(self.nodes)
        return [name for name in self.graph.analysis(discrete_choices) if name in nodes]

    @cached_property
    def _allows_tf32(self) -> bool:
        return structure.allows_tf32(self.graph, self.nodes)

    @property
    def _rounds_computed_values(self) -> bool:
        """Whether an explicit narrowing cast reads a computed value, whose last bits can tip it."""
        nodes = set(self.nodes)
        given = self.graph.by_name.keys() - nodes
        casts = (self.graph.analysis(explicit_roundings) & nodes) - self.graph.analysis(quantizers)
        return any(structure.behind_views(self.graph, name, given).name in nodes for name in casts)

    @cached_property
    def _quantizers(self) -> set[str]:
        """The quantisers of computed values, whose last bits can tip them."""
        nodes = set(self.nodes)
        given, found = self.graph.by_name.keys() - nodes, self.graph.analysis(quantizers) & nodes
        operands = {name: self.graph[name].inputs[0] for name in found}
        return {x for x in found if structure.behind_views(self.graph, operands[x], given).name in nodes}

    @cached_property
    def _codes(self) -> dict[str, Unrounded]:
        """The results that are quantised values."""
        given = self.graph.by_name.keys() - set(self.nodes)
        found = {name: unrounded(self.graph, name, given) for name in self.results.values()}
        return {name: each for name, each in found.items() if each}

    def has_tolerance(self, name: str) -> bool:
        """Whether the result `name` is judged as floats, and not as integers or codes."""
        return self.graph[name].dtype.is_float and not self.graph[name].dtype.is_fp8

    def expect(self, values: NamedTensors, sizes: Mapping[str, int]) -> Expected:
        """The references for one call: float64, eager, and under TF32 two ways to round the operands."""
        wanted = list(dict.fromkeys(self.results.values()))
        # First, since it checks the indices that would make eager assert on the device.
        exact = self._run(values, wanted, sizes, exact=True)
        # The module would make its own choices.
        if self.eager and not any(name in values for name in self.choices):
            eager = {name: Result.of(x) for name, x in self.eager(values).items()}
        else:
            eager = self.in_own_types(values, sizes)
        samples = {name: [ReferenceSample(eager[name])] for name in wanted}
        if any(getattr(self.graph[name].op, "fp8_probabilities", False) for name in self.nodes):
            # The interpreter rounds the softmax's weights as a kernel may, and the module does not.
            rounded = self.in_own_types(values, sizes) if self.eager else eager
            for name in wanted:
                sample = ReferenceSample(rounded[name], FP8_SOFTMAX_WEIGHT)
                samples[name] = [*samples[name], sample] if self.eager else [sample]
        if self._allows_tf32:
            # Not in float64: float32's noise can tip TF32's rounding, so that equal terms no longer cancel.
            rounded = self._run(values, wanted, sizes, tf32=True)
            truncated = self._run(values, wanted, sizes, tf32="truncate")
            for name in wanted:
                # Truncation's error is mostly a bias, which varies little. At full weight, bf16 would pass.
                samples[name] += [ReferenceSample(rounded[name]), ReferenceSample(truncated[name], 0.5)]
        return Expected(values, sizes, exact, samples)

    def outline(self, values: NamedTensors, sizes: Mapping[str, int]) -> Expected:
        """One pass, which shows whether a call has finite results and of what size. It can judge nothing."""
        own = self.in_own_types(values, sizes)
        return Expected(values, sizes, own, {name: [ReferenceSample(x)] for name, x in own.items()})

    def in_float64(self, values: NamedTensors, sizes: Mapping[str, int]) -> dict[str, Result]:
        return self._run(values, list(dict.fromkeys(self.results.values())), sizes, exact=True)

    def in_own_types(self, values: NamedTensors, sizes: Mapping[str, int]) -> dict[str, Result]:
        return self._run(values, list(dict.fromkeys(self.results.values())), sizes)

    def judge(self, calls: Sequence[ObservedCall], beside_huge: bool = False) -> Judgement:
        """The worst result of these calls.

        Where a few ill-conditioned elements make the error, eager's is one lucky or unlucky sample. So it
        is also sampled on values a few last bits away. Such values round to the same TF32, so the error of
        that rounding is sampled on other grids. A huge result is too large for either, and is a large
        enough sample. Results that are judged apart from a huge one of their call are `beside_huge`, and get
        neither too.

        The bound is that of all the samples, which follow from the references alone. None can narrow it, so
        those that remain when a candidate is already within it are not computed.
        """
        judgement = self._judge(calls)
        if beside_huge or calls[0][0].is_recomputed:
            return judgement
        # A stream of their own, so that later draws do not depend on how many were computed.
        sampler = replace(self, random=self.random.twin())
        has_grids = self._allows_tf32 and _resampled_on_grids(calls[0][0])
        rounds = [sampler.resampled]
        if self._quantizers:
            rounds.append(sampler._tipped)
        if has_grids:
            rounds += [sampler._on_other_grids] * TF32_ROUNDS
        for more in rounds:
            if not 1 < judgement.finding.margin < math.inf:
                break
            calls = [(more(expected), got) for expected, got in calls]
            judgement = self._judge(calls)
        return judgement

    def _judge(self, calls: Sequence[ObservedCall]) -> Judgement:
        tolerances: dict[str, Tolerance] = {}
        found = [Judgement("", Finding(0.0, "equal"), calls[0][0], tolerances)]
        reduction = structure.longest_reduction(self.graph, self.nodes, calls[0][0].sizes)
        noise = self.noise + codes.summing_error(self.graph, self.nodes, calls[0][0].sizes)
        for label, name in self.results.items():
            count, is_float = calls[0][0].exact[name].numel(), self.has_tolerance(name)
            pools = is_float and is_pooled(calls[0][0].exact[name])
            for group in [calls] if pools else [[call] for call in calls]:
                last, got = group[-1][0], pooled([Result.of(results[label]) for _, results in group]).whole()
                if count and is_float:
                    references = [expected for expected, _ in group]
                    tolerances[label] = self._tolerance(name, references, reduction, noise)
                    found.append(Judgement(label, tolerances[label].judge(got), last, tolerances))
                elif count and name in self._codes:
                    found.append(Judgement(label, self._judge_codes(name, last, got), last, tolerances))
                elif count:
                    found.append(Judgement(label, self._judge_integers(name, last, got), last, tolerances))
        return max(found, key=lambda judgement: judgement.finding.margin)

    def _tolerance(self, name: str, group: Sequence[Expected], reduction: int, noise: float) -> Tolerance:
        alike = zip(*(expected.samples[name] for expected in group), strict=True)
        samples = [replace(results[0], values=pooled([x.values for x in results])) for results in alike]
        exact = pooled([expected.exact[name] for expected in group])
        return Tolerance(exact, samples, self.graph[name].dtype.as_torch, reduction, noise)

    def _judge_codes(self, name: str, expected: Expected, got: Tensor) -> Finding:
        """Judges, of all the values that round to `got`, those nearest to the true ones before rounding."""
        before = self._codes[name]
        values = {key: x.float() if key in before.widened else x for key, x in expected.values.items()}
        # One row has one scale, whose rounding is a single draw: eager's may be exact by luck.
        noise = codes.unit_roundoff(self.graph, self.nodes) / 4
        oracle = replace(self, graph=before.graph, results={name: name}, eager=None, noise=noise)
        want = oracle.expect(values, expected.sizes)
        exact = want.exact[name].whole().double()
        nearest = codes.nearest_source(got.to(exact.device), exact, before.roundings)
        return oracle.judge([(want, {name: nearest})]).finding

    def _judge_integers(self, name: str, expected: Expected, got: Tensor) -> Finding:
        """Integers must equal float64's or eager's, except where the floats that decide them are tied."""
        exact, eager = expected.exact[name].whole(), expected.eager(name).whole()
        if got.is_floating_point():
            got, eager = got.float(), eager.float()
        as_eager = got == eager
        finding = judge_integers(got, exact, as_eager)
        if finding.margin == 0:
            return finding
        got, exact, as_eager = (x.to(self.random.device) for x in (got, exact, as_eager))

        def deciders(node: str) -> tuple[Tensor, float]:
            oracle = replace(self, results={node: node}, eager=None)
            want = oracle.expect(expected.values, expected.sizes)
            if node in expected.values:
                return want.exact[node].whole(), 0.0
            error = squares = 0.0
            results = (want.exact[node], *(x.values for x in want.samples[node]))
            for true, *samples in zip(*(x.pieces() for x in results), strict=True):
                error = max(error, *(float((x - true).nan_to_num(0, 0, 0).abs().max()) for x in samples))
                squares += float(true.nan_to_num(0, 0, 0).square().sum())
            size = math.sqrt(squares / want.exact[node].numel())
            epsilon = torch.finfo(self.graph[node].dtype.as_torch).eps
            return want.exact[node].whole(), 5 * error + epsilon * size

        given = expected.values.keys() - self.choices
        ties = tied(self.graph, name, got, exact, expected.sizes, deciders, given)
        return judge_integers(got, exact, as_eager | ties)

    def resampled(self, expected: Expected) -> Expected:
        """`expected` with more samples of eager's error, taken on perturbed values."""
        samples = {name: list(results) for name, results in expected.samples.items()}
        for sample in range(1, RESAMPLES + 1):
            nearby = self.expect(
                perturbed(self.graph, expected.values, self.random.generator), expected.sizes
            )
            for name, results in samples.items():
                if self.has_tolerance(name):
                    exact = expected.exact[name].whole()
                    shift = exact - nearby.exact[name].whole().to(exact.device)
                    results += [
                        ReferenceSample(
                            Result.of(x.values.whole().to(exact.device) + shift), x.weight, sample
                        )
                        for x in nearby.samples[name]
                    ]
        if self._rounds_computed_values:
            floats = list(filter(self.has_tolerance, samples))
            for name, result in self._run(expected.values, floats, expected.sizes, exact="unrounded").items():
                beside = Result.of(result.whole().to(expected.exact[name].device))
                samples[name].append(ReferenceSample(beside, TIPPED_WEIGHT, is_sparse=True))
        return replace(expected, samples=samples)

    def _tipped(self, expected: Expected) -> Expected:
        """`expected` with two samples in which the values on a quantiser's boundaries fall the other way."""
        samples = {name: list(results) for name, results in expected.samples.items()}
        floats = list(filter(self.has_tolerance, samples))
        error = codes.summing_error(self.graph, self.nodes, expected.sizes)
        share = max(codes.LEAST_TIP, codes.unit_roundoff(self.graph, self.nodes), error)
        for factor in (1 - share, 1 + share) if floats else ():
            graph, added = tipped(self.graph, self._quantizers, factor)
            oracle = replace(self, graph=graph, nodes=[*self.nodes, *added])
            for name, result in oracle._run(expected.values, floats, expected.sizes, exact=True).items():
                beside = Result.of(result.whole().to(expected.exact[name].device))
                samples[name].append(ReferenceSample(beside, is_sparse=True))
        return replace(expected, samples=samples)

    def _on_other_grids(self, expected: Expected) -> Expected:
        """`expected` with more samples of TF32's error, from operands rounded on randomly scaled grids."""
        samples = {name: list(results) for name, results in expected.samples.items()}
        for scale in self.random.uniform((TF32_GRIDS,), torch.float32, 0.5, 1.0).tolist():
            rounded = self._run(
                expected.values, _resampled_on_grids(expected), expected.sizes, tf32=Tf32Grid(scale)
            )
            for name, result in rounded.items():
                sample = max(x.sample for x in samples[name]) + 1
                beside = Result.of(result.whole().to(expected.exact[name].device))
                samples[name].append(ReferenceSample(beside, sample=sample))
        return replace(expected, samples=samples)

    def _run(
        self, values: NamedTensors, wanted: Sequence[str], sizes: Mapping[str, int], **options: Any
    ) -> dict[str, Result]:
        device = self.random.device
        synchronize(device)
        self.lock.yield_share()
        nodes = [name for name in self.nodes if name not in values] if self.choices else self.nodes
        # Experts that lie on the host stay there, and only the chosen ones travel.
        experts = read_in_part(self.graph, [self.graph[name] for name in nodes], wanted, sizes)
        if in_place := {name: values_of(values[name]) for name in experts if name in values}:
            values = {**values, **in_place}
        return chunked.run_nodes(self.graph, nodes, values, wanted, sizes, device=device, **options)


def _pieces(results: Iterable[Result]) -> Iterator[Tensor]:
    """Their pieces, with FP8 widened, since few ops take it."""
    return (x.float() if x.itemsize == 1 else x for result in results for x in result.pieces())


def _resampled_on_grids(expected: Expected) -> list[str]:
    """The results that are small enough to hold once for every grid."""
    floats = {name: x for name, x in expected.exact.items() if x.dtype.is_floating_point}
    return [name for name, x in floats.items() if x.numel() <= MOST_ELEMENTS_ON_GRIDS]


def pooled(results: Sequence[Result]) -> Result:
    return results[0] if len(results) == 1 else Result.of(torch.stack([x.whole() for x in results]))


def is_pooled(exact: Result) -> bool:
    return exact.dtype.is_floating_point and exact.numel() < TINY_RESULT


def calls_to_pool(expected: Expected) -> int:
    """How many calls are judged together. One error of a tiny result is too small a sample."""
    counts = [x.numel() for x in expected.exact.values() if x.dtype.is_floating_point and x.numel()]
    return min(-(-TINY_RESULT // min(counts, default=TINY_RESULT)), 8)
