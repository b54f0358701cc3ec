"""Progress lines for the user, and the seconds that each stage takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

WAITING = "wait for the GPU"


class WorkClock:
    """The clock that stages and budgets are counted in. It stands still while others have the GPU."""

    def __init__(self) -> None:
        self.waited = 0.0

    def __call__(self) -> float:
        return time.monotonic() - self.waited

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.waited += time.monotonic() - began


class Progress:
    """Prints a line for each stage, and adds up its seconds. Without a console it is silent."""

    def __init__(self, console: Console | None = None, clock: WorkClock | None = None) -> None:
        self.clock = clock or WorkClock()
        self._console = console or Console(quiet=True)
        self._start = time.monotonic()
        self._seconds: dict[str, float] = {}

    @property
    def seconds(self) -> dict[str, float]:
        waited = {WAITING: self.clock.waited} if self.clock.waited else {}
        stages = self._seconds | waited | {"total": time.monotonic() - self._start}
        return {name: round(seconds, 2) for name, seconds in stages.items()}

    @contextmanager
    def stage(self, name: str, detail: str = "") -> Iterator[None]:
        """Times a part of the work. Stages do not nest, and one that recurs adds to its total."""
        label = f"{name}: {detail}" if detail else name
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
        self._console.print(Text(f"{seconds:6.1f} s  {label}", style="dim"), soft_wrap=True)

    def say(self, text: str, heading: str = "") -> None:
        self._console.print(Text.assemble((heading, "bold"), text), soft_wrap=True)
