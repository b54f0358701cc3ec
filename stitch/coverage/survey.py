"""Tries architectures in other processes, so that a hang or a crash costs one result."""

import gc
import hashlib
import logging
import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch import nn

from stitch import api
from stitch.coverage.instances import LIBRARIES, NoInstanceError, instance_of, library_of
from stitch.coverage.results import Outcome, Result
from stitch.errors import CandidateError, InconclusiveError, ProgramError, UsageError
from stitch.frontend.blame import summary
from stitch.frontend.capture import capture
from stitch.frontend.check import check_capture
from stitch.frontend.program.load import Program
from stitch.planning.planner import make_plan
from stitch.planning.sources import source_files
from stitch.suggestions import suggestion
from stitch.target.spec import Target

_MOST_FOR_A_CHILD = 40


def choose(patterns: Sequence[str]) -> list[str]:
    """The architectures, as `library/name`, that match a library's name or a glob. No pattern means all."""
    chosen: dict[str, None] = {}
    for pattern in patterns or [library for library in LIBRARIES if find_spec(library)] or LIBRARIES:
        library, _, glob = pattern.partition("/")
        if library not in LIBRARIES:
            raise UsageError(
                f"There is no library {library}.", suggestion(library, LIBRARIES, "The libraries are")
            )
        if not find_spec(library):
            raise UsageError(f"{library} is not installed.", "Install the `coverage` extra.")
        names = library_of(library).architectures()
        if not (found := [name for name in names if fnmatchcase(name, glob or "*")]):
            raise UsageError(f"{library} has no architecture {glob}.", suggestion(glob, names, "It has"))
        chosen |= dict.fromkeys(f"{library}/{name}" for name in found)
    return list(chosen)


def in_sample_order(names: Sequence[str], first: Collection[str]) -> list[str]:
    """Those in `first`, then the others by the SHA-256 of their names, which nobody can choose."""
    return sorted(names, key=lambda name: (name not in first, hashlib.sha256(name.encode()).digest()))


def sampled(names: Sequence[str], results: Mapping[str, Result], count: int | None) -> list[str]:
    """The first of `names`, up to the `count`-th that may have an instance."""
    counted = [name for name in names if name not in results or results[name].outcome != "no instance"]
    return list(
        names if count is None or len(counted) < count else names[: names.index(counted[count - 1]) + 1]
    )


def survey(
    wanted: Callable[[], Sequence[str]],
    builds: bool,
    jobs: int,
    timeout: float,
    on_result: Callable[[Result], None],
) -> None:
    """Tries architectures until none is `wanted`, which is asked again after each result."""
    children: list[_Child] = []
    try:
        while names := wanted():
            running = [child.name for child in children if child.name]
            for name in [name for name in names if name not in running][: jobs - len(running)]:
                if all(child.name for child in children):
                    children.append(_Child(builds))
                next(child for child in children if not child.name).begin(name)
            wait([child.pipe for child in children if child.name], timeout=1)
            for child in [child for child in children if child.name]:
                if result := child.poll(timeout):
                    on_result(result)
            children = [child for child in children if child.process.is_alive() or child.name]
    finally:
        for child in children:
            child.stop()


class _Child:
    """A process that tries one architecture after another, since its imports take as long as a build.

    For each name it sends None once it has an instance, and then the result.
    """

    def __init__(self, builds: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self._began, self._has_instance, self._tried = "", 0.0, False, 0
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(builds, theirs))
        self.process.start()
        theirs.close()

    def begin(self, name: str) -> None:
        self.name, self._began, self._has_instance = name, time.monotonic(), False
        self.pipe.send(name)

    def poll(self, timeout: float) -> Result | None:
        try:
            while self.pipe.poll():
                if ending := self.pipe.recv():
                    return self._result(*ending)
                self._has_instance = True
        except (EOFError, ConnectionError):
            self.process.join()
            return self._cut_short("crashed", f"Its process ended with status {self.process.exitcode}.")
        is_late = time.monotonic() - self._began > timeout
        return self._cut_short("unfinished", f"It took over {timeout:g} s.") if is_late else None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def _cut_short(self, outcome: Outcome, reason: str) -> Result:
        self.stop()
        return self._result(outcome if self._has_instance else "no instance", reason)

    def _result(self, outcome: Outcome, reason: str) -> Result:
        name, self.name, self._tried = self.name, "", self._tried + 1
        # A fault may have spoilt its CUDA context, and PyTorch's caches only grow.
        if outcome in ("wrong", "crashed") or self._tried == _MOST_FOR_A_CHILD:
            self.stop()
        return Result(
            name=name, outcome=outcome, reason=reason, seconds=round(time.monotonic() - self._began, 1)
        )


def _serve(builds: bool, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    while name := pipe.recv():
        try:
            model, kwargs = instance_of(*name.split("/"))
        except NoInstanceError as error:
            pipe.send(("no instance", str(error)))
            continue
        pipe.send(None)
        pipe.send(judge(model, kwargs, builds))
        del model, kwargs
        gc.collect()
        torch.cuda.empty_cache()


def judge(model: nn.Module, kwargs: dict[str, Any], builds: bool = False) -> tuple[Outcome, str]:
    """What becomes of one model, and why."""
    try:
        if builds:
            device = "cuda" if torch.cuda.is_available() else "cpu"
            moved = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in kwargs.items()}
            api.compile(model.to(device), (), moved, budget=0, timing=False, profile=False)
        else:
            _plan(model, kwargs)
    except ProgramError as error:
        return "wrong" if "graph and the model differ" in error.cause else "refused", error.cause
    except CandidateError as error:
        return "wrong", error.cause
    except InconclusiveError as error:
        return "unfinished", error.cause
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "crashed", f"{summary(error)}\n  {os.path.basename(place.filename)}:{place.lineno}"
    return "right", ""


def _plan(model: nn.Module, kwargs: dict[str, Any]) -> None:
    captured = capture(Program.from_module(model, (), kwargs))
    check_capture(captured)
    source_files(make_plan(captured.graph, Target()))
