"""Tells the user what is happening, and keeps the seconds of each stage."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from stitch.report import wording
from stitch.report.model import Round
from stitch.workers.gpu_lock import GpuLock, GpuNeed

WAITING = "wait for the GPU"


class Progress:
    """Silent without a console. Stages do not nest, and one that recurs adds to its total."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(quiet=True)
        self._turns: GpuLock | None = None
        self._waited = 0.0
        self._start = self.clock()
        self._seconds: dict[str, float] = {}

    def clock(self) -> float:
        """The seconds that stages and budgets are counted in. It stops during a wait for the GPU."""
        return time.monotonic() - self._waited

    @property
    def seconds(self) -> dict[str, float]:
        waited = {WAITING: self._waited} if self._turns or self._waited else {}
        stages = self._seconds | waited | {"total": time.monotonic() - self._start}
        return {name: round(seconds, 2) for name, seconds in stages.items()}

    @contextmanager
    def taking_turns(self, lock: Path) -> Iterator[None]:
        """Within it, each stage holds what it needs of a GPU that other processes use too."""
        before = self._turns
        with closing(GpuLock(lock)) as self._turns:
            try:
                yield
            finally:
                self._turns = before

    def give_way(self) -> None:
        """For a long stage that shares the GPU: it pauses here while others measure."""
        if self._turns and self._turns.held == "shared":
            self._take("shared")

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For the part of a stage that measures, where the rest shares the GPU."""
        self._take("alone")
        try:
            yield
        finally:
            self._take("shared")

    @contextmanager
    def keeping_a_share(self) -> Iterator[None]:
        """For work that runs in the background from one stage into the next, and so cannot give way."""
        self._take("shared")
        turns, self._turns = self._turns, None
        try:
            yield
        finally:
            self._turns = turns
            self._take("unused")

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._waited += time.monotonic() - began

    def _take(self, need: GpuNeed) -> None:
        if self._turns:
            with self.waiting():
                self._turns.take(need)

    @contextmanager
    def stage(self, name: str, detail: str = "", gpu: GpuNeed = "shared") -> Iterator[None]:
        label = f"{name}: {detail}" if detail else name
        self._take(gpu)
        start = self.clock()
        try:
            if self._console.is_terminal and not self._console.quiet:
                with self._console.status(Text(label)):
                    yield
            else:
                yield
        finally:
            seconds = self.clock() - start
            self._seconds[name] = self._seconds.get(name, 0.0) + seconds
            self._take("unused")
        self._console.print(Text(f"{seconds:6.1f} s  {label}", style="dim"), soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)

    def round_began(self, number: int, round_: Round) -> None:
        title = (f"Round {number}, {round_.kind}. ", "bold")
        self._console.print(Text.assemble(title, round_.diagnosis), soft_wrap=True)

    def round_ended(self, round_: Round) -> None:
        failures = [
            f"{m.source}: {m.strategy} is out: {' '.join(m.failure.split())[:300]}"
            for m in round_.measurements
            if m.failure
        ]
        for line in (*failures, *map(wording.change, round_.changes), wording.outcome(round_)):
            self.say(f"  {line}")
