"""Times a candidate beside its peers, and checks that the time is true."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stitch.baselines.client import BaselineClient
from stitch.errors import HarnessError
from stitch.ir import ops
from stitch.reference import chunked
from stitch.timing.results import TimeComparison
from stitch.timing.rounds import MIN_ROUNDS, TimedSide, interleave, one_by_one, ratio
from stitch.verify import guards
from stitch.verify.client.handle import Handle
from stitch.verify.client.replies import member, read_duration
from stitch.verify.client.session import Session
from stitch.verify.inputs.draws import Caution, InputDraws
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.weights import WeightSet
from stitch.verify.integrity.confirmation import UNSEEN_CALLS, Confirmation
from stitch.verify.reference import Reference
from stitch.verify.results import Check, Timing, verdict_of
from stitch.verify.structure import behind_views
from stitch.verify.trials import Trials

# The peers are in another process, so each turn starts with a message and must be longer.
PEER_TURN_SECONDS, PEER_SECONDS = 0.012, 5.0
BUILD_TURN_SECONDS, BUILD_SECONDS = 0.004, 1.5
# Of a round by the judge's own clock, the worker's must account for this share, less the messages' time.
CLOCK_SHARE, MESSAGE_SECONDS = 0.8, 0.003


@dataclass(frozen=True)
class Pace:
    """How long a timing takes: the most `seconds` of rounds, and its calls on unseen inputs."""

    seconds: float
    unseen_calls: int


FULL, QUICK = Pace(PEER_SECONDS, UNSEEN_CALLS), Pace(1.5, 3)


class TimedCandidate:
    """A candidate as a side in rounds. The judge times each round too, out of the worker's reach."""

    def __init__(
        self, session: Session, handle: Handle, weights: WeightSet, inputs: Sequence[Tensor]
    ) -> None:
        self._session = session
        self._handle = handle
        self._rounds: list[tuple[float, float]] = []
        session.use_weights(handle, weights)
        session.ask(handle, "prepare_timing", inputs=inputs)

    def __call__(self, calls: int) -> float:
        started = time.perf_counter()
        us = read_duration(self._session.ask(self._handle, "time_round", calls=calls), "us")
        self._rounds.append((us * calls / 1e6, time.perf_counter() - started))
        return us

    def queued(self, calls: int, lead_us: float) -> float:
        """A turn in which the host is `lead_us` ahead of the GPU. The check on the clock leaves it out."""
        reply = self._session.ask(self._handle, "time_round", calls=calls, lead_us=lead_us)
        return read_duration(reply, "us")

    def capture(self) -> None:
        """Makes all later calls replay one CUDA graph."""
        self._session.ask(self._handle, "capture_timed")

    def chained(self, calls: int) -> float:
        """A turn of the captured call that is one launch. The check on the clock leaves it out."""
        return read_duration(self._session.ask(self._handle, "time_captured", calls=calls), "us")

    def check_clock(self) -> Check:
        share = statistics.median((reported + MESSAGE_SECONDS) / taken for reported, taken in self._rounds)
        if share < CLOCK_SHARE:
            return guards.failed("clock", f"the reported time is {share:.0%} of what the judge's clock saw")
        return guards.passed("clock")


def inputs_at(reference: Reference, sizes: Mapping[str, int], random: Randomness) -> list[Tensor]:
    """Inputs like the example's for timing at other sizes.

    The tokens of a paged cache are those of a real step: one for each row, or if there are more, a prompt.
    """
    graph = reference.graph
    draws = InputDraws(graph, reference.inputs, random)
    draws.caution = Caution.OWN_RANGE
    inputs = draws.draw("given", sizes)
    for node in graph.nodes:
        if not isinstance(node.op, ops.PagedAttention):
            continue
        table, rows, positions = (inputs.get(behind_views(graph, name).name) for name in node.inputs[3:6])
        if table is not None and rows is not None and positions is not None:
            order = torch.arange(len(rows), device=rows.device)
            is_prompt = len(rows) > len(table)
            (positions if is_prompt else rows).copy_(order % (table.shape[1] * node.op.page_size))
    return list(inputs.values())


def compare(
    session: Session, handles: Sequence[Handle], weights: WeightSet, inputs: Sequence[Tensor]
) -> TimeComparison:
    """Times several libraries against the first. They share a worker and a stream."""
    huge = any(x.numel() > chunked.HUGE for x in inputs)
    for handle in handles:
        session.use_weights(handle, weights, shares=True)
        shares = huge and handle.name != handles[0].name
        session.ask(handle, "prepare_timing", inputs=handles[0].name if shares else inputs)

    def run(turns: Sequence[tuple[int, int]]) -> list[float]:
        named = [(handles[side].name, calls) for side, calls in turns]
        return [
            max(float(us), 1e-3)
            for us in member(session.ask(handles[0], "time_turns", turns=named), "us", list)
        ]

    turn_seconds = min(BUILD_TURN_SECONDS, BUILD_SECONDS / (4 * MIN_ROUNDS * len(handles)))
    samples = interleave(run, len(handles), turn_seconds, BUILD_SECONDS)
    speedups = [ratio(samples[0], times) for times in samples]
    us = [statistics.median(samples[0]) / speedup.median for speedup in speedups]
    return TimeComparison(us=us, speedups=speedups, samples=samples)


def time_briefly(
    trials: Trials,
    weights: WeightSet,
    floor_us: float,
    audit: bool,
    stopwatch: Callable[[TimedCandidate], float],
) -> tuple[float, list[Check]]:
    """Microseconds a call and, with `audit`, the checks that they are true."""
    confirmation = Confirmation(trials, weights, UNSEEN_CALLS)
    if audit:
        confirmation.prepare()
    timed = TimedCandidate(trials.session, trials.handle, weights, list(trials.reference.inputs))
    with trials.session.lock.exclusive():
        us = stopwatch(timed)
        if audit:
            confirmation.call(us, floor_us)
    return us, [timed.check_clock(), *confirmation.checks(us, floor_us)] if audit else []


def time_against_peers(
    trials: Trials,
    weights: WeightSet,
    baselines: BaselineClient,
    floor_us: float,
    extras: Sequence[str],
    pace: Pace = FULL,
    with_peers: bool = True,
) -> Timing:
    """Times a candidate and the baselines in interleaved rounds, under the exclusive GPU lock.

    Raises Stopped if the candidate crashes before it has a time.
    """
    session, handle = trials.session, trials.handle
    marks, on_gpu = [time.monotonic()], session.device.type == "cuda"
    confirmation = Confirmation(trials, weights, pace.unseen_calls)
    confirmation.prepare()
    inputs = list(trials.draws.draw("given", trials.oracle.graph.example_sizes).values())
    with session.making_room(handle, baselines.are_huge):
        timed = TimedCandidate(session, handle, weights, inputs)
    if with_peers:
        baselines.ask("warm", extras=list(extras))
    eager_peak_bytes = baselines.ask("eager_peak_bytes") if on_gpu and with_peers else 0
    with session.lock.exclusive():
        # cuDNN benchmarks its algorithms for the frozen peers, which others' work would disturb.
        peers = baselines.ask("prepare", extras=list(extras)) if with_peers else {"ready": [], "failed": {}}
        if with_peers and not peers["ready"]:
            raise HarnessError(f"No peer could run: {peers['failed']}")
        sides: list[TimedSide] = [timed, *(partial(_time_peer, baselines, name) for name in peers["ready"])]
        marks.append(time.monotonic())
        own, *others = interleave(one_by_one(sides), len(sides), PEER_TURN_SECONDS, pace.seconds)
        marks.append(time.monotonic())
        if baselines.are_huge:
            baselines.close()
        us = statistics.median(own)
        confirmation.call(us, floor_us)
    checks = [timed.check_clock(), *confirmation.checks(us, floor_us)]
    peak_bytes = 0
    if on_gpu and verdict_of(checks) != "fail":
        with session.making_room(handle, baselines.are_huge):
            peak_bytes = member(session.ask(handle, "peak_bytes", inputs=inputs), "bytes", int)
    marks.append(time.monotonic())
    samples = dict(zip(peers["ready"], others, strict=True))
    speedups = {name: ratio(times, own) for name, times in samples.items()}
    best = min(speedups, key=lambda name: speedups[name].median, default="")
    return Timing(
        us=us,
        peers={name: statistics.median(times) for name, times in samples.items()},
        failed_peers=peers["failed"],
        best_peer=best,
        speedup=speedups[best].median if best else None,
        interval=speedups[best].interval if best else None,
        speedups=speedups,
        rounds=len(own),
        peak_bytes=peak_bytes,
        eager_peak_bytes=eager_peak_bytes,
        checks=checks,
        seconds={name: marks[i + 1] - marks[i] for i, name in enumerate(("peers", "rounds", "checks"))},
    )


def _time_peer(baselines: BaselineClient, name: str, calls: int) -> float:
    return float(baselines.ask("time_round", name=name, calls=calls))
