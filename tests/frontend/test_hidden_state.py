"""State that a graph cannot carry: Python values and generators."""

import itertools
import random
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stitch.errors import ProgramError
from stitch.frontend.check import check_capture
from tests.frontend.helpers import Function, assert_matches_eager, captured

steps = 0


@dataclass(slots=True)
class Schedule:
    step: int = 0


def warm_up(self, x):
    self.calls += 1
    return x * 2 if self.calls > 1000 else x


def nested(self, x):
    self.parts["schedule"].step += 1
    return x * (self.parts["schedule"].step // 500 + 1)


def window(self, x):
    self.recent.append(x)
    return self.recent[0] if len(self.recent) == self.recent.maxlen else x


def previous(self, x):
    self.memory.last, last = x, self.memory.last
    return x if last is None else last


def first(self, x):
    self.first = x + 1 if self.first is None else self.first
    return self.first


def in_a_global(_, x):
    global steps
    steps += 1
    return -x if steps % 10**6 == 0 else x


class InAClass(torch.nn.Module):
    calls = 0

    def forward(self, x):
        InAClass.calls += 1
        return -x if self.calls == -1 else x


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (Function(warm_up, calls=0), "self.calls"),
        (Function(nested, parts={"schedule": Schedule()}), r"self.parts\['schedule'\].step"),
        (Function(window, recent=deque(maxlen=50)), "self.recent"),
        (Function(previous, memory=SimpleNamespace(last=None)), "self.memory.last"),
        (Function(first, first=None), "self.first"),
        (Function(lambda self, x: x + next(self.count) // 10**6, count=itertools.count()), "self.count"),
        (Function(lambda _, x: x + (random.random() < 1e-12)), r"\w+\.random"),
        (Function(in_a_global), "test_hidden_state.steps"),
        (InAClass(), "InAClass.calls"),
    ],
)
def test_python_state_that_a_few_calls_do_not_show_is_refused(model, name):
    with pytest.raises(ProgramError, match=f"changes {name}, and a later call reads it"):
        check_capture(captured(model, torch.arange(3)))


def test_logs_and_caches_are_accepted_and_left_as_they_were():
    def forward(self, x):
        self.stats.calls += 1
        self.log.append(x.sum())
        self.last, self.shape = (x, x * 2), x.shape
        if not self.warned:
            self.warned = True
        if len(x) not in self.tables:
            self.tables[len(x)] = x.new_ones(len(x)).cumsum(0).to(x) * self.scale
        return x + self.tables[len(x)]

    stats, log, tables = SimpleNamespace(calls=0), [], {}
    model = Function(forward, stats=stats, log=log, tables=tables, warned=False, scale=torch.ones(3))
    check_capture(captured(model, torch.ones(3)))
    assert model.stats is stats and model.log is log and not hasattr(model, "last")
    assert (stats.calls, log, tables, model.warned) == (0, [], {}, False)


def test_a_value_kept_from_a_call_at_another_size_is_caught():
    def forward(self, x):
        self.longest = torch.sym_max(self.longest, x.shape[0])
        return x / self.longest

    shapes = [{0: torch.export.Dim("n", max=9)}]
    with pytest.raises(ProgramError, match="at n = 1"):
        check_capture(
            captured(Function(forward, longest=0), torch.ones(4), dynamic_shapes=shapes), [{"n": 9}]
        )


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, g: torch.randn(x.shape, generator=g),
        lambda x, g: torch.empty_like(x).uniform_(generator=g),
        lambda x, g: torch.multinomial(x, 1, generator=g),
    ],
)
def test_only_the_default_generator_is_accepted(draw):
    with pytest.raises(ProgramError, match=r"generator of its own.*\n.*generator=g"):
        captured(lambda x: draw(x, torch.Generator()), torch.ones(3))
    assert captured(lambda x: draw(x, torch.default_generator), torch.ones(3)).graph.draws


def test_seeding_inside_forward_is_refused():
    def forward(x):
        with torch.random.fork_rng([]):
            torch.manual_seed(3)
            return x + torch.rand(3)

    with pytest.raises(ProgramError, match="seeds or rewinds"):
        check_capture(captured(forward, torch.ones(3)))


def test_arrays_tensors_in_containers_and_generators_are_put_back():
    def forward(self, x):
        self.counts += 1
        self.table[:] = (1, 2, 3)
        self.parts["bytes"].append(7)
        self.parts["random"].random()
        if not torch.compiler.is_exporting():
            self.totals[0].add_(x.sum())
            self.totals[1][0].resize_(5).fill_(2)
            self.unused.add_(1)
        return x * torch.from_numpy(self.table), torch.from_numpy(self.table)

    counts, table, totals = np.zeros(2), np.zeros(3, np.float32), [torch.zeros(()), (torch.zeros(2),)]
    parts = {"bytes": bytearray(b"a"), "random": random.Random(1)}
    model = Function(forward, counts=counts, table=table, totals=totals, parts=parts, unused=torch.zeros(1))
    capture = captured(model, torch.ones(3))
    assert_matches_eager(capture)
    with pytest.raises(ProgramError, match="a later call reads it"):
        check_capture(capture)
    assert [x.tolist() for x in capture.weights.values()][-1] == [1, 2, 3]
    assert model.counts is counts and not counts.any() and not table.any() and not model.unused.any()
    assert (totals[0].item(), totals[1][0].tolist()) == (0, [0, 0])
    assert parts["bytes"] == b"a" and parts["random"].getstate() == random.Random(1).getstate()
