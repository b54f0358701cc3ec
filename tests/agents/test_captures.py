import json
import subprocess
import sys

import pytest
import torch

from stitch.agents import captures
from stitch.frontend.capture import capture
from stitch.frontend.program import ProgramOptions, load_program

PROGRAM = """
import os
import torch
import settings

TABLE = torch.full((8,), float(os.environ.get("TABLE", 1)))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(8, eps=float(os.environ.get("EPS", 1e-5)))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, y):
        self.calls += 1
        x, y = (y, x) if os.environ.get("SWAP") else (x, y)
        scores = self.norm(x - y).masked_fill(x > settings.limit(x.shape[0]), -torch.inf)
        return (scores * TABLE + torch.tensor([0.5] * 8))[:, : int(os.environ.get("END", 8))]


def get_inputs():
    return [torch.randn(4, 8), torch.randn(4, 8)]
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "model.py").write_text(PROGRAM)
    (tmp_path / "settings.py").write_text("def limit(rows):\n    return 9\n")
    return lambda: load_program(tmp_path / "model.py", ProgramOptions(device="cpu"))


@pytest.fixture
def captured(load):
    found = capture(load())
    captures.remember(found, allow_foreign=False)
    return found


def test_a_recalled_capture_is_the_same_and_leaves_the_model_alone(load, captured):
    program = load()
    with torch.no_grad():
        program.model.norm.weight.fill_(3)
    recalled = captures.recall(program, allow_foreign=False)
    assert (recalled.graph, recalled.signature) == (captured.graph, captured.signature)
    torch.testing.assert_close(recalled.weights, captured.weights | {"norm.weight": torch.full((8,), 3.0)})
    assert program.model.calls == 0


@pytest.mark.parametrize(("name", "value"), [("EPS", "1e-6"), ("TABLE", "2"), ("SWAP", "1"), ("END", "9")])
def test_a_model_that_does_something_else_is_captured_afresh(load, captured, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert captures.recall(load(), allow_foreign=False) is None


def test_an_edit_of_an_imported_file_counts_where_the_example_misses_it(load, captured, tmp_path):
    (tmp_path / "settings.py").write_text("def limit(rows):\n    return 9 if rows < 100 else 1\n")
    assert captures.recall(load(), allow_foreign=False) is None


def test_a_build_from_the_cache_imports_no_tracer(tmp_path, load):
    def build(before=""):
        script = f"import sys; {before}from stitch.cli import main; main()"
        flags = ["build", tmp_path / "model.py", "-o", tmp_path / "out", "--device", "cpu", "--json"]
        return json.loads(subprocess.run([sys.executable, "-c", script, *flags], capture_output=True).stdout)

    assert build()["verdict"] == "pass"
    again = build("sys.modules['torch._dynamo'] = None; ")
    assert (again["verdict"], again["stored"]) == ("pass", True), again["error"]
