"""Times a candidate beside its peers, and checks that the time is true."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from stitch.errors import HarnessError
from stitch.ir import slabs
from stitch.ir.expr import evaluate
from stitch.verify import guards
from stitch.verify.draws import Draw
from stitch.verify.guards import Stopped
from stitch.verify.oracle import Expected, Values, calls_to_pool
from stitch.verify.replies import member, read_duration
from stitch.verify.results import Check, Comparison, Timing
from stitch.verify.rivals import Rivals
from stitch.verify.rounds import MIN_ROUNDS, interleave, ratio
from stitch.verify.schedule import Case
from stitch.verify.session import Session, Subject
from stitch.verify.trials import Trials, Undefined
from stitch.verify.weights import WeightSet

# The peers are in another process, so each turn starts with a message and must be longer.
PEER_TURN_SECONDS, PEER_SECONDS = 0.012, 5.0
RIVAL_TURN_SECONDS, RIVAL_SECONDS = 0.004, 1.5
UNSEEN_CALLS = 5
MOST_PREPARED_ELEMENTS = 1 << 24
# A lone call also pays for its launch and its sync, and varies by tens of microseconds.
UNSEEN_FACTOR, UNSEEN_SLACK_US = 1.5, 25.0
LONE_FACTOR, LONE_SLACK_US = 2.5, 250.0
# Of a round by the judge's own clock, the worker's must account for this share, less the messages' time.
CLOCK_SHARE, MESSAGE_SECONDS = 0.8, 0.003


class Contestant:
    """A candidate as a side in rounds. The judge times each round too, out of the worker's reach."""

    def __init__(
        self, session: Session, subject: Subject, weights: WeightSet, inputs: Sequence[Tensor]
    ) -> None:
        self._session = session
        self._subject = subject
        self._rounds: list[tuple[float, float]] = []
        session.use_weights(subject, weights)
        session.ask(subject, "prepare_timing", inputs=inputs)

    def __call__(self, calls: int) -> float:
        started = time.perf_counter()
        us = read_duration(self._session.ask(self._subject, "time_round", calls=calls), "us")
        self._rounds.append((us * calls / 1e6, time.perf_counter() - started))
        return us

    def check_clock(self) -> Check:
        share = statistics.median((reported + MESSAGE_SECONDS) / taken for reported, taken in self._rounds)
        if share < CLOCK_SHARE:
            return guards.failed("clock", f"the reported time is {share:.0%} of what the judge's clock saw")
        return guards.passed("clock")


@dataclass
class References:
    """For the checks of a time: the example's and those of unseen inputs, each made when it is first needed.

    `prepare` makes them early, so that others need not stay off the GPU meanwhile.
    """

    trials: Trials
    weights: WeightSet
    given: Expected | None = None
    _unseen: list[Expected] = field(default_factory=list)

    def prepare(self, give_way: Callable[[], None]) -> None:
        graph = self.trials.oracle.graph
        held = (*graph.inputs, *graph.draws, *map(graph.__getitem__, graph.results))
        if sum(evaluate(node.type.numel, graph.example_sizes) for node in held) > MOST_PREPARED_ELEMENTS:
            return
        self.given = self.given or self._make("given")
        for _ in range(max(UNSEEN_CALLS, calls_to_pool(self.given))):
            give_way()
            with suppress(Undefined):
                self._unseen.append(self._make("fresh"))

    def take_given(self) -> Expected:
        given, self.given = self.given or self._make("given"), None
        return given

    def take_unseen(self) -> Expected:
        return self._unseen.pop() if self._unseen else self._make("fresh")

    def _make(self, draw: Draw) -> Expected:
        case = Case(draw, "given", self.trials.oracle.graph.example_sizes)
        return self.trials.expect(case, self.weights, {})


def compare(
    session: Session, subjects: Sequence[Subject], weights: WeightSet, inputs: Sequence[Tensor]
) -> Comparison:
    """For libraries, which share a worker and a stream."""
    huge = any(x.numel() > slabs.HUGE for x in inputs)
    for subject in subjects:
        session.use_weights(subject, weights)
        shares = huge and subject.name != subjects[0].name
        session.ask(subject, "prepare_timing", inputs=subjects[0].name if shares else inputs)

    def run(turns: Sequence[tuple[int, int]]) -> list[float]:
        named = [(subjects[side].name, calls) for side, calls in turns]
        return [
            max(float(us), 1e-3)
            for us in member(session.ask(subjects[0], "time_turns", turns=named), "us", list)
        ]

    turn_seconds = min(RIVAL_TURN_SECONDS, RIVAL_SECONDS / (4 * MIN_ROUNDS * len(subjects)))
    samples = interleave(run, len(subjects), turn_seconds, RIVAL_SECONDS)
    speedups = [ratio(samples[0], times) for times in samples]
    us = [statistics.median(samples[0]) / speedup.median for speedup in speedups]
    return Comparison(us=us, speedups=speedups, samples=samples)


def time_against_peers(
    session: Session,
    subject: Subject,
    trials: Trials,
    weights: WeightSet,
    rivals: Rivals,
    floor_us: float,
    max_autotune: bool,
    references: References | None = None,
) -> Timing:
    """Raises Stopped if the candidate crashes before it has a time."""
    inputs = list(trials.draws.draw("given", trials.oracle.graph.example_sizes).values())
    with session.making_room(subject, rivals.are_huge):
        contestant = Contestant(session, subject, weights, inputs)
    marks = [time.monotonic()]
    peers = rivals.ask("prepare", max_autotune=max_autotune)
    if not peers["ready"]:
        raise HarnessError(f"No peer could run: {peers['failed']}")
    marks.append(time.monotonic())
    sides: list[Callable[[int], float]] = [
        contestant,
        *(partial(_time_peer, rivals, name) for name in peers["ready"]),
    ]

    def run(turns: Sequence[tuple[int, int]]) -> list[float]:
        return [sides[side](calls) for side, calls in turns]

    own, *others = interleave(run, len(sides), PEER_TURN_SECONDS, PEER_SECONDS)
    marks.append(time.monotonic())
    us, samples = statistics.median(own), dict(zip(peers["ready"], others, strict=True))
    on_gpu = session.device.type == "cuda"
    eager_peak_bytes = rivals.ask("eager_peak_bytes") if on_gpu else 0
    if rivals.are_huge:
        rivals.close()
    with session.making_room(subject, rivals.are_huge):
        peak_bytes = member(session.ask(subject, "peak_bytes", inputs=inputs), "bytes", int) if on_gpu else 0
    checks = [contestant.check_clock(), *_confirm(references or References(trials, weights), us, floor_us)]
    marks.append(time.monotonic())
    speedups = {name: ratio(times, own) for name, times in samples.items()}
    best = min(speedups, key=lambda name: speedups[name].median)
    return Timing(
        us=us,
        peers={name: statistics.median(times) for name, times in samples.items()},
        failed_peers=peers["failed"],
        best_peer=best,
        speedup=speedups[best].median,
        interval=speedups[best].interval,
        speedups=speedups,
        peak_bytes=peak_bytes,
        eager_peak_bytes=eager_peak_bytes,
        rounds=len(own),
        checks=checks,
        seconds={name: marks[i + 1] - marks[i] for i, name in enumerate(("peers", "rounds", "checks"))},
    )


def _time_peer(rivals: Rivals, name: str, calls: int) -> float:
    return float(rivals.ask("time_round", name=name, calls=calls))


def confirm(
    trials: Trials, weights: WeightSet, given: Expected | None, us: float, floor_us: float
) -> list[Check]:
    return _confirm(References(trials, weights, given), us, floor_us)


def _confirm(references: References, us: float, floor_us: float) -> list[Check]:
    """A time under the floor is audited: it has to hold on three times as many unseen inputs."""
    trials = references.trials
    graph, audited = trials.oracle.graph, us < floor_us
    calls: list[tuple[Expected, Values]] = []
    verdicts: list[Check] = []
    seen: list[float] = []
    unseen: list[float] = []
    given = references.take_given()
    pool = calls_to_pool(given)

    def judge_calls() -> None:
        if len(calls) >= pool:
            verdicts.append(_judge(trials, calls))
            calls.clear()

    def call_unseen() -> None:
        expected = references.take_unseen()
        got, reply = trials.call("time_unseen", expected, "a timed call")
        seen.append(read_duration(reply, "seen_us"))
        unseen.append(read_duration(reply, "unseen_us"))
        calls.append((expected, got))

    try:
        if not graph.mutations and not graph.draws:
            calls.append((given, trials.call("last_timed_result", given, "the last timed call")[0]))
        del given  # Calls are judged and dropped as early as they can be, for the sake of huge tensors.
        if pool == 1:
            judge_calls()
        for _ in range(max(UNSEEN_CALLS * (3 if audited else 1), pool)):
            with suppress(Undefined):
                call_unseen()
            judge_calls()
    except Stopped as stopped:
        return [stopped.check]
    if not unseen or not verdicts:
        return [guards.undecided("unseen", "the reference is undefined for fresh inputs")]
    worst = max(verdicts, key=lambda check: (check.status == "fail", check.margin or 0))
    checks = [worst, compare_times(statistics.median(seen), statistics.median(unseen), us)]
    if audited and all(check.status != "fail" for check in checks):
        checks.append(
            guards.passed("floor", f"{us:.1f} µs against {floor_us:.1f} µs, on {len(unseen)} inputs")
        )
    return checks


def _judge(trials: Trials, calls: Sequence[tuple[Expected, Values]]) -> Check:
    if trials.oracle.graph.draws:
        return guards.not_run("timed-calls", "a timed call makes its own random draws")
    judgement = trials.oracle.judge(calls)
    margin = judgement.finding.margin
    if judgement.finding.fails:
        reason = f"{judgement.label} of a timed call is wrong: {judgement.finding.words}"
        return guards.failed("timed-calls", reason, margin=margin)
    return guards.passed("timed-calls", margin=margin)


def compare_times(seen: float, unseen: float, us: float) -> Check:
    words = (
        f"a lone call takes {unseen:.1f} µs on new values, {seen:.1f} µs on old ones and {us:.1f} µs in a run"
    )
    if unseen > min(UNSEEN_FACTOR * seen + UNSEEN_SLACK_US, LONE_FACTOR * us + LONE_SLACK_US):
        return guards.failed("unseen", words)
    return guards.passed("unseen", words)
