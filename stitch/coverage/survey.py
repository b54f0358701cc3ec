"""Tries architectures, each in a process of its own, so that a hang or a crash costs one result."""

import gc
import logging
import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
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


def survey(
    names: Sequence[str], builds: bool, jobs: int, timeout: float, on_result: Callable[[Result], None]
) -> list[Result]:
    """Without `builds` it forks, so call it in a process that has no threads and sees no GPU."""
    context = multiprocessing.get_context("spawn" if builds else "fork")
    if not builds:
        torch.set_num_threads(1)
        _plan(nn.Linear(2, 2), {"input": torch.ones(2, 2)})  # Every child then has the imports and tables.
        gc.freeze()  # Or each child's collector would copy the whole heap, by touching it.
    waiting, results = list(reversed(names)), {}
    running: dict[Any, _Job] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                job = _Job(context, waiting.pop(), builds)
                running[job.pipe] = job
            wait(list(running), timeout=1)
            for job in list(running.values()):
                if result := job.poll(timeout):
                    running.pop(job.pipe).stop()
                    results[job.name] = result
                    on_result(result)
    finally:
        for job in running.values():
            job.stop()
    return [results[name] for name in names]


class _Job:
    """A child, which sends None once it has an instance, and then its result."""

    def __init__(self, context: Any, name: str, builds: bool) -> None:
        self.name, self.began, self.has_instance = name, time.monotonic(), False
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_child, args=(name, builds, theirs))
        self.process.start()
        theirs.close()

    def poll(self, timeout: float) -> Result | None:
        try:
            while self.pipe.poll():
                if ending := self.pipe.recv():
                    return self._result(*ending)
                self.has_instance = True
        except EOFError:
            self.process.join()
            return self._cut_short("crashed", f"Its process ended with status {self.process.exitcode}.")
        is_late = time.monotonic() - self.began > timeout
        return self._cut_short("unfinished", f"It took over {timeout:g} s.") if is_late else None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def _cut_short(self, outcome: Outcome, reason: str) -> Result:
        return self._result(outcome if self.has_instance else "no instance", reason)

    def _result(self, outcome: Outcome, reason: str) -> Result:
        seconds = round(time.monotonic() - self.began, 1)
        return Result(name=self.name, outcome=outcome, reason=reason, seconds=seconds)


def _child(name: str, builds: bool, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        model, kwargs = instance_of(*name.split("/"))
    except NoInstanceError as error:
        return pipe.send(("no instance", str(error)))
    pipe.send(None)
    return pipe.send(judge(model, kwargs, builds))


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
