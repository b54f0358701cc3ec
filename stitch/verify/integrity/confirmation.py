"""Confirms a time: the timed calls must be right, and as fast on inputs that the candidate has never seen."""

import statistics
from contextlib import suppress

import torch

from stitch.timing.clock import time_calls
from stitch.verify import guards
from stitch.verify.client.replies import read_duration
from stitch.verify.guards import Stopped
from stitch.verify.inputs.draws import DrawName
from stitch.verify.inputs.schedule import Case
from stitch.verify.inputs.weights import WeightSet
from stitch.verify.numerics.oracle import Expected, ObservedCall, calls_to_pool
from stitch.verify.numerics.pooling import Pool, elements_of_call
from stitch.verify.results import Check
from stitch.verify.trials import Trials, Undefined

UNSEEN_CALLS = 5
# A lone call also pays for its launch and its sync, and varies by tens of microseconds.
UNSEEN_FACTOR, UNSEEN_SLACK_US = 1.5, 25.0
LONE_FACTOR, LONE_SLACK_US = 2.5, 250.0
# On an idle GPU an empty call takes some tens of microseconds.
BUSY_US = 200.0
# Of a call's inputs and results. Up to here, the references of all calls are held at once.
MOST_HELD_ELEMENTS = 1 << 24


class Confirmation:
    """The checks on one time, in three parts: `prepare`, `call` and `checks`.

    Only `call` needs the GPU to itself. A large model's references are made, and judged, within it.
    """

    def __init__(self, trials: Trials, weights: WeightSet, count: int) -> None:
        self._trials = trials
        self._weights = weights
        self._count = count
        self._given: Expected | None = None
        self._graph = graph = trials.oracle.graph
        self._is_small = elements_of_call(graph, graph.example_sizes) <= MOST_HELD_ELEMENTS
        self._repeats_itself = not graph.mutations and not graph.draws
        self._pool_size = 1
        self._ready: list[Expected] = []
        self._pools: list[Pool] = []
        self._verdicts: list[Check] = []
        self._times: list[tuple[float, float]] = []
        self._delays: list[float] = []
        self._stopped: Check | None = None

    def prepare(self) -> None:
        if self._is_small:
            self._given = self._expect("given")
            self._pool_size = calls_to_pool(self._given)
            for _ in range(self._filling_pools(self._count)):
                with suppress(Undefined):
                    self._ready.append(self._expect("fresh"))

    def call(self, us: float, floor_us: float) -> None:
        """Makes the calls on unseen inputs: three times as many if the time is under the floor.

        If they look slow, twice as many follow, since a short burst of other work can hit most of a few.
        """
        try:
            self._fetch_last_timed_call()
            self._call_unseen(count := self._filling_pools(self._count * (3 if us < floor_us else 1)))
            if self._times and self._compare(us).status != "pass":
                self._call_unseen(2 * count + -2 * count % self._pool_size)
        except Stopped as stopped:
            self._stopped = stopped.check

    def checks(self, us: float, floor_us: float) -> list[Check]:
        if self._stopped:
            return [self._stopped]
        self._judge_calls()
        if not self._times or not self._verdicts:
            return [guards.undecided("unseen", "the reference is undefined for fresh inputs")]
        worst = max(self._verdicts, key=lambda check: (check.status == "fail", check.margin or 0))
        checks = [worst, self._compare(us)]
        if us < floor_us and all(check.status != "fail" for check in checks):
            words = f"{us:.1f} µs against {floor_us:.1f} µs, on {len(self._times)} inputs"
            checks.append(guards.passed("floor", words))
        return checks

    def _compare(self, us: float) -> Check:
        seen, unseen = map(statistics.median, zip(*self._times, strict=True))
        return compare_times(seen, unseen, us, statistics.median(self._delays))

    def _filling_pools(self, count: int) -> int:
        """`count`, rounded up so that with the last timed call it fills whole pools."""
        return count + -(count + self._repeats_itself) % self._pool_size

    def _expect(self, draw: DrawName) -> Expected:
        return self._trials.expect(Case(draw, "given", self._graph.example_sizes), self._weights, {})

    def _fetch_last_timed_call(self) -> None:
        given, self._given = self._given or self._expect("given"), None
        self._pool_size = calls_to_pool(given)
        if self._repeats_itself:
            self._keep(self._trials.call("last_timed_result", given, "the last timed call")[0])

    def _call_unseen(self, count: int) -> None:
        for _ in range(count):
            if not self._is_small:
                self._judge_calls()
            with suppress(Undefined):
                self._call_once()

    def _call_once(self) -> None:
        expected = self._ready.pop() if self._ready else self._expect("fresh")
        call, reply = self._trials.call("time_unseen", expected, "a timed call")
        self._times.append((read_duration(reply, "seen_us"), read_duration(reply, "unseen_us")))
        self._delays.append(empty_call_us(self._trials.session.device))
        self._keep(call)

    def _keep(self, call: ObservedCall) -> None:
        if self._graph.draws:
            self._verdicts.append(guards.not_run("timed-calls", "a timed call makes its own random draws"))
            return
        if not self._pools or len(self._pools[-1].calls) == self._pool_size:
            self._pools.append(Pool(self._trials.oracle))
        self._pools[-1].add(call)

    def _judge_calls(self) -> None:
        """Judges each full pool and drops it, since its calls may hold huge tensors."""
        while self._pools and len(self._pools[0].calls) == self._pool_size:
            self._verdicts.append(_judge(self._pools.pop(0)))


def _judge(pool: Pool) -> Check:
    judgement = pool.judge()
    margin = judgement.finding.margin
    if judgement.finding.fails:
        return judgement.finding.as_failure("timed-calls", f"{judgement.label} of a timed call is wrong")
    return guards.passed("timed-calls", margin=margin)


def empty_call_us(device: torch.device) -> float:
    """The time of a lone call that does nothing. On a GPU that others use, it waits for its turn."""
    element = torch.empty(1, device=device)
    return [time_calls(element.zero_, 1, device)[0] for _ in range(2)][-1]


def compare_times(seen: float, unseen: float, us: float, empty: float = 0.0) -> Check:
    words = (
        f"a lone call takes {unseen:.1f} µs on new values, {seen:.1f} µs on old ones and {us:.1f} µs in a run"
    )
    if unseen <= min(UNSEEN_FACTOR * seen + UNSEEN_SLACK_US, LONE_FACTOR * us + LONE_SLACK_US):
        return guards.passed("unseen", words)
    if empty < BUSY_US:
        return guards.failed("unseen", words)
    busy = guards.undecided("unseen", f"the GPU is busy with other work: an empty call takes {empty:.0f} µs")
    return busy.model_copy(update={"advice": "Time it again when the GPU is idle."})
