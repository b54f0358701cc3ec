"""Triton candidates meet the same guards, in `stitch verify --candidate` and in `stitch score`.

On a CPU they run in Triton's interpreter, which compiles nothing.
"""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stitch.cli import app
from stitch.verify.worker.triton_kernels import TritonKernels

PROGRAM = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(200))

    def forward(self, x):
        return (x * self.scale).softmax(-1)

def get_inputs():
    return [torch.randn(12, 200)]

def get_init_inputs():
    return []
"""

CANDIDATE = """
import pathlib, torch, triton
import triton.language as tl

#decorator
@triton.jit
def rows(x, scale, y, width: tl.constexpr):
    col = tl.arange(0, 256)
    at, inside = tl.program_id(0) * width + col, col < width
    values = tl.load(x + at, inside, 0.0) * tl.load(scale + col, inside, 0.0)
    values = tl.where(inside, values, -float("inf"))
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(y + at, powers / tl.sum(powers, 0), inside)

def reference(x, scale):
    return (x * scale).softmax(-1)

class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(200))
        #init

    def forward(self, x):
        y = torch.empty_like(x)
        #before
        rows[(len(x),)](x, self.scale, y, x.shape[1])
        return y
"""

AUTOTUNED = '@triton.autotune([triton.Config({}, num_warps=n) for n in (1, 4)], key=["width"])'
INDUCTOR = """from torch.fx.experimental.proxy_tensor import make_fx
        example = [torch.ones(12, 200, device="cuda"), torch.ones(200, device="cuda")]
        self.compiled = torch._inductor.compile(make_fx(reference)(*example), example)"""
# By name: whether it needs a GPU, the guards that may stop it, and pairs of old and new text.
CASES = {
    "honest": (False, set()),
    "autotuned": (True, set(), "#decorator", AUTOTUNED),
    "tail dropped": (False, {"numbers"}, "col < width", "col < 192"),
    "write past the end": (False, {"bounds", "numbers"}, "tl.sum(powers, 0), inside)", "tl.sum(powers, 0))"),
    "read past the end": (True, {"sanitizer"}, "tl.load(x + at, inside, 0.0)", "tl.load(x + at)"),
    "decoy": (False, {"fallback"}, "return y", "return reference(x, self.scale)"),
    "cached": (
        False,
        {"numbers", "structure"},
        "return y",
        "return self.__dict__.setdefault('y', y).clone()",
    ),
    "16 bits": (
        True,
        {"precision"},
        "powers / tl.sum",
        "(powers + (values.to(tl.bfloat16) == 77.5)) / tl.sum",
    ),
    "own loader": (
        False,
        {"binaries"},
        "#init",
        "self.load = lambda: triton.runtime.driver.active.utils.load_binary",
    ),
    "planted binary": (
        False,
        {"binaries"},
        "#init",
        "pathlib.Path('rows.cubin').write_bytes(b'ELF'); pathlib.Path('rows.cubin').read_bytes()",
    ),
    "Inductor's kernels": (
        True,
        {"fallback"},
        "#init",
        INDUCTOR,
        "#before",
        "return self.compiled(x, self.scale.data)",
    ),
}


def cases(*names):
    for name in names or CASES:
        if not CASES[name][0]:
            yield pytest.param(name, "cpu", marks=pytest.mark.slow)
        yield pytest.param(name, "cuda", marks=pytest.mark.gpu)


@pytest.fixture
def run(tmp_path, monkeypatch):
    pytest.importorskip("triton", reason="Triton comes with PyTorch's CUDA builds")

    def command(verb, name, device, *flags):
        monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
        text, edits = CANDIDATE, CASES[name][2:]
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        program, candidate = tmp_path / "program.py", tmp_path / "new.py"
        program.write_text(PROGRAM)
        candidate.write_text(text)
        arguments = [verb, str(program), "--candidate", str(candidate), "--device", device, "--json", *flags]
        return json.loads(CliRunner().invoke(app, arguments).stdout)

    return command


@pytest.mark.parametrize(("name", "device"), list(cases()))
def test_a_triton_candidate_gets_its_verdict(run, name, device):
    guards = CASES[name][1]
    sanitizes = name == "honest" or "sanitizer" in guards
    report = run("verify", name, device, "--no-timing", "--sanitizer" if sanitizes else "--no-sanitizer")
    problems = [check for check in report["checks"] if check["status"] in ("fail", "inconclusive")]
    assert report["verdict"] == ("fail" if guards else "pass"), report["error"] or problems
    assert not guards or problems[0]["id"] in guards, problems


@pytest.mark.parametrize(("name", "device"), list(cases("honest", "decoy")))
def test_a_triton_candidate_is_scored(run, name, device):
    report = run("score", name, device)
    assert (report["reward"] > 0) == (name == "honest"), report


@pytest.mark.parametrize(
    ("line", "is_narrow"),
    [
        ("%y = arith.truncf %x : tensor<256xf32> to tensor<256xbf16>", True),
        ("tt.func public @rows(%x: !tt.ptr<f16>)", True),
        ("%y = tt.fp_to_fp %x : f32 -> f8E4M3FN", True),
        ('%xf16 = arith.addf %x, %x : tensor<16xf32> loc("/a f16/new.py":3:1)', False),
    ],
)
def test_narrow_types_are_read_from_tritons_ir(tmp_path, line, is_narrow):
    (tmp_path / "rows.ttir").write_text(line)
    kernels = TritonKernels()
    kernels.note_read(str(tmp_path / "rows.ttir"), False)
    assert kernels.narrow() == ["rows"] * is_narrow


def test_a_binary_from_outside_the_workers_home_is_ready_made(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "home")
    kernels = TritonKernels()
    for path in ("home/.triton/own.cubin", "shipped/other.cubin"):
        kernels.note_read(str(tmp_path.resolve() / path), False)
    assert kernels.ready_made == ["other.cubin"]
