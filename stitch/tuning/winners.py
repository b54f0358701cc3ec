"""What tuning learns about a problem: a step's maths, sizes and layouts, whatever model it is in."""

import re
from collections.abc import Iterable

from pydantic import BaseModel

from stitch.ir.traits import is_tf32
from stitch.planning.planner import form_of
from stitch.report.model import BUILT_IN
from stitch.schedule.plan import Plan
from stitch.schedule.strategy import Strategy
from stitch.toolchain.cache import key_of
from stitch.tuning.design import Attempt, Code

# A step must gain this share of its time to be worth a verification.
MIN_GAIN = 0.01


class Winner(BaseModel):
    """The fastest known strategy for a problem, and those that were measured and are no faster."""

    strategy: Strategy
    beaten: list[Strategy] = []

    def after(self, earlier: "Winner | None") -> "Winner":
        """What this and an `earlier` finding add up to. Where they disagree, this one stands."""
        if earlier is None:
            return self
        if earlier.strategy == self.strategy or earlier.strategy in self.beaten:
            return _winner(self.strategy, [*earlier.beaten, *self.beaten])
        if self.strategy in earlier.beaten:
            return _winner(earlier.strategy, [*earlier.beaten, *self.beaten])
        return self


def problem_key(plan: Plan, source: str) -> str:
    """The same for any two steps that one strategy suits equally. No step's or tensor's name is in it."""
    graph, step = plan.graph, plan.by_source[source]
    form = form_of(plan, step)
    words = set(re.findall(r"\w+", form))
    ranges = sorted(repr(symbol) for symbol in graph.symbols if symbol.name in words)
    heavy_op = plan.heavy_op(step)
    return key_of(form, *ranges, str(heavy_op is not None and is_tf32(graph, heavy_op)))


def round_winner(kept: Code, incumbent: Attempt, proposals: list[Attempt]) -> Winner | None:
    """What a round shows of one source, whose code is now `kept`. A model's files are no part of it.

    A faster proposal that was not kept is not beaten: its gain may count in a model where the step is hotter.
    """
    timed = [a for a in (incumbent, *proposals) if a.code.author == BUILT_IN and not a.failure and a.us]
    kept_us = next((attempt.us for attempt in timed if attempt.code == kept), None)
    if kept_us is None:
        return None
    losers = [a for a in timed if a is incumbent or (a.us or 0.0) >= (1 - MIN_GAIN) * kept_us]
    winner = _winner(kept.strategy, (attempt.code.strategy for attempt in losers))
    return winner if winner.beaten else None


def _winner(strategy: Strategy, rivals: Iterable[Strategy]) -> Winner:
    return Winner(strategy=strategy, beaten=[each for each in dict.fromkeys(rivals) if each != strategy])
