"""A loop with a fake compiler, for the tests of its routes."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from stitch.agents import graph
from stitch.agents.coder import Coder
from stitch.agents.planner import Planner
from stitch.agents.recall import remember
from stitch.agents.state import BuildState
from stitch.agents.verifier import Verifier
from stitch.agents.written import contest
from stitch.artifact.manifest import describe
from stitch.frontend.capture import capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.planning import sources
from stitch.planning.planner import make_plan
from stitch.progress import Progress
from stitch.target.spec import Target
from stitch.toolchain.library import CompileError, Library
from stitch.tuning import compile_session
from stitch.tuning.design import Tuning


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(256)
        self.gate, self.up, self.down = (nn.Linear(256, 256, bias=False) for _ in range(3))

    def forward(self, x):
        x = self.norm(x)
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


@pytest.fixture(scope="module")
def captured():
    example = (torch.randn(512, 256, dtype=torch.bfloat16),)
    return capture(Program.from_module(Gated().bfloat16().eval(), example, {}, None, ProgramOptions()))


@pytest.fixture(scope="module")
def plan(captured):
    return make_plan(captured.graph, Target())


@pytest.fixture
def search(captured, tmp_path, monkeypatch):
    def run(
        judge,
        budget=1000.0,
        timed=True,
        profiler=None,
        wrap=lambda roles: roles,
        start=None,
        quick=False,
        database=None,
    ):
        def fake_source(plan, step):
            return (
                f"#error {step.source}"
                if (step.source, step.strategy) in judge.uncompilable
                else str(step.strategy)
            )

        def fake_compile(job):
            broken = [file.stem for file in job.src_dir.glob("steps/*.cu") if "#error" in file.read_text()]
            return CompileError(broken[0], "error: scripted") if broken else Library(job.src_dir)

        monkeypatch.setattr(compile_session, "step_source", fake_source)
        monkeypatch.setattr(contest, "spare_judge", nullcontext)
        monkeypatch.setattr(sources, "step_source", fake_source)
        monkeypatch.setattr(compile_session, "compile_libraries", lambda jobs: list(map(fake_compile, jobs)))
        manifest = describe(captured.graph, captured.signature, "sm_90")
        compiler, progress = (
            compile_session.CompileSession(captured.graph, manifest, Target(), "gpu", tmp_path),
            Progress(),
        )
        verifier = Verifier(compiler, judge, progress, timed, budget, profiler, quick)
        roles = graph.Roles(
            Planner(compiler, progress, start or Tuning(), database), Coder(compiler, progress), verifier
        )
        state = graph.run(wrap(roles), BuildState(), tmp_path / "checkpoint.sqlite", lambda state: None)
        if database:
            remember(state, compiler.plan(state.current), database)
            (tmp_path / "checkpoint.sqlite").unlink()
        return state

    return run
