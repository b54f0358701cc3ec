"""A session compiles a design while its caller does something else."""

import os
import threading

import pytest
import torch
from torch import nn

from stitch.artifact.manifest import describe
from stitch.errors import HarnessError
from stitch.target.spec import Target
from stitch.toolchain.library import Library
from stitch.tuning import compile_session
from stitch.tuning.design import CodingTask, Design
from tests.frontend.helpers import captured


@pytest.fixture
def session(tmp_path):
    capture = captured(nn.ReLU(), torch.randn(4))
    manifest = describe(capture.graph, capture.signature, "sm_90")
    return compile_session.CompileSession(capture.graph, manifest, Target(), "gpu", tmp_path)


def test_what_compiled_in_the_background_is_not_compiled_again(session, monkeypatch, tmp_path):
    threads = []

    def compile_libraries(jobs, runner=None):
        threads.append(threading.current_thread())
        return [Library(tmp_path / "lib.so") for _ in jobs]

    monkeypatch.setattr(compile_session, "compile_libraries", compile_libraries)
    with session.compiling([Design()]):
        assert session.candidate(Design()).library == tmp_path / "lib.so"
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_a_failure_of_the_caller_stops_the_compilers(session, monkeypatch, tmp_path):
    stopped = []

    def compile_libraries(jobs, runner):
        with pytest.raises(HarnessError) as error:
            runner.run(["sleep", "60"], "step", tmp_path, tmp_path)
        stopped.append(error)

    monkeypatch.setattr(compile_session, "compile_libraries", compile_libraries)
    with pytest.raises(KeyError), session.compiling([Design()]):
        raise KeyError
    assert stopped


def test_speculation_yields_the_cores_and_ends_once_the_real_files_are_compiled(
    session, monkeypatch, tmp_path
):
    priorities, ended = [], threading.Event()

    def compile_libraries(jobs, runner=None):
        if runner:
            priorities.append(os.nice(0))
            with pytest.raises(HarnessError):
                runner.run(["sleep", "60"], "step", tmp_path, tmp_path)
            ended.set()
        return [Library(tmp_path / "lib.so") for _ in jobs]

    monkeypatch.setattr(compile_session, "compile_libraries", compile_libraries)
    ((source, step),) = session.plan(Design()).by_source.items()
    tasks, own = [CodingTask(source=source, strategy=step.strategy, why="")], os.nice(0)
    with session.compiling([]):
        session.speculate(Design(), tasks)
        session.precompile(Design(), tasks)
        assert ended.wait(30)
    assert priorities == [min(own + 3, 19)] and os.nice(0) == own
