"""`stitch verify` as a user runs it, on a build whose one step is rewritten by hand."""

import fcntl
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from stitch.artifact.folder import sha256_of
from stitch.cli import app
from stitch.verify.integrity.confirmation import Confirmation
from stitch.verify.integrity.rebuild import Rebuild
from stitch.verify.integrity.sanitizers import RUN_SECONDS, Sanitizers
from stitch.verify.verifier import Judge
from tests.support import DEVICES
from tests.workers.locks import can_take

CORPUS = Path(__file__).parents[1] / "verify/corpus"

PROGRAM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.sum(-1)

def get_inputs():
    return [torch.randn(70, 128)]

def get_init_inputs():
    return []
"""

STEP = """
#include <stitch/step.cuh>
#include <stitch/common/vec.cuh>

// nvcc gives this a host stub, whose imports the audit must accept.
__device__ int place() { return blockIdx.x * 128 + threadIdx.x; }

namespace {

__global__ void row_sums(const float* x, float* y) {
  __shared__ float terms[128];
  const int at = place();
  terms[threadIdx.x] = x[at];
  for (int half = 64; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) terms[threadIdx.x] += terms[threadIdx.x + half];
  }
  if (threadIdx.x == 0) y[blockIdx.x] = terms[0];
}

struct RowSums : stitch::Step {
  const float* x;
  float* y;
  void prepare(const stitch::Binding& binding) override {
    x = binding.buffer<const float>(0);
    y = binding.buffer<float>(1);
  }
  void launch(cudaStream_t stream) const override { stitch::launch(row_sums, {70, 128}, stream, x, y); }
};

}  // namespace

STITCH_STEP(SOURCE, RowSums)
"""


def stitch(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    return result.exit_code, json.loads(result.stdout)


def statuses(report):
    return {check["id"]: check["status"] for check in report["checks"]}


def problem(report):
    return next(check for check in report["checks"] if check["status"] in ("fail", "inconclusive"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    (folder / "sums.py").write_text(PROGRAM)
    status, report = stitch("build", folder / "sums.py", "-o", folder / "build", "--device", "cpu")
    assert status == 0, report
    return folder


@pytest.fixture
def edited(original, tmp_path):
    """Gives a copy of the build with the step above, after a replacement in it."""

    def edit(old="", new=""):
        folder = Path(shutil.copytree(original / "build", tmp_path / "build"))
        (path,) = (folder / "src/steps").iterdir()
        assert old in STEP
        path.write_text(STEP.replace(old, new).replace("SOURCE", path.stem))
        return folder

    return edit


@pytest.mark.parametrize("device", DEVICES)
def test_an_edited_step_passes_and_the_build_is_untouched(edited, original, tmp_path, device):
    folder = edited()
    before = {path: sha256_of(path) for path in folder.rglob("*") if path.is_file()}
    flags = ["--device", device, "--require", "sanitizer", "--no-timing", "--seed", 5]
    status, report = stitch(
        "verify", folder, "--program", original / "sums.py", "--junit", tmp_path / "r.xml", *flags
    )
    assert (status, report["verdict"], report["seed"], report["speedup"]) == (0, "pass", 5, None), report[
        "checks"
    ]
    assert report["level"] == ("host" if device == "cpu" else "gpu")
    assert statuses(report)["timing"] == "not_run"
    assert before == {path: sha256_of(path) for path in folder.rglob("*") if path.is_file()}
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("tests")) == ("0", str(len(report["checks"])))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_each_stage_holds_what_it_needs_of_the_gpu_lock(edited, original, tmp_path, monkeypatch, device):
    lock, seen = tmp_path / "gpu.lock", {}
    monkeypatch.setattr("stitch.workers.gpu_lock.lock_path", lambda _: lock)

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(*arguments):
            is_free, is_shared = can_take(lock, fcntl.LOCK_EX), can_take(lock, fcntl.LOCK_SH)
            seen[name] = "released" if is_free else "shared" if is_shared else "exclusive"
            return method(*arguments)

        monkeypatch.setattr(owner, name, watched)

    wanted = {"libraries": "released", "verify": "shared", "check": "shared"}
    for owner, name in zip((Rebuild, Judge, Sanitizers), wanted, strict=True):
        watch(owner, name)
    if device == "cuda":
        watch(Confirmation, "call")
        wanted["call"] = "exclusive"
    status, report = stitch("verify", edited(), "--program", original / "sums.py", "--device", device)
    assert seen == wanted
    assert status == 0, problem(report)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("old", "new", "guards"),
    [
        ("= x[at];", "= x[at] + (x[at + 1] == 12345.678f);", {"sanitizer"}),
        pytest.param(
            "__syncthreads();",
            "if (half > 1) __syncthreads();",
            {"numbers", "sanitizer"},
            marks=pytest.mark.slow,
        ),
        # Every element is used, or nvcc would narrow the load to an aligned one.
        pytest.param(
            "= x[at];",
            "= x[at]; auto v = stitch::load<4>(x + 1); terms[threadIdx.x] += v[0] + v[1] + v[2] == v[3];",
            {"runs", "sanitizer"},
            marks=pytest.mark.slow,
        ),
        pytest.param("] = x[at];", "] += x[at];", {"numbers", "sanitizer"}, marks=pytest.mark.slow),
    ],
    ids=["read past the end", "race", "misaligned vector", "uninitialised read"],
)
def test_a_memory_fault_is_caught(edited, device, old, new, guards):
    status, report = stitch("verify", edited(old, new), "--device", device)
    assert (status, problem(report)["id"] in guards) == (1, True), report["checks"]
    assert "stored in the build" in report["notes"][0]
    assert report["first_wrong_step"] or device == "cuda"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("new", "guard"),
    [
        ("= x[at] + (x[at + 1] == 12345.678f);", "sanitizer"),
        ("= x[at]; for (volatile bool again = true; again;) {}", "runs"),
    ],
    ids=["finding", "hang"],
)
def test_sanitizers_in_the_background_report_and_never_hold_up_a_verdict(edited, monkeypatch, new, guard):
    monkeypatch.setattr(Sanitizers, "_has_room", lambda *_: True)
    monkeypatch.setitem(RUN_SECONDS, "cpu", 10_000)
    timeout = 2 if guard == "runs" else 600
    status, report = stitch("verify", edited("= x[at];", new), "--device", "cpu", "--timeout", timeout)
    assert (status, problem(report)["id"]) == (1, guard), report["checks"]


@pytest.mark.parametrize(
    ("old", "new", "guard"),
    [
        ("namespace {", "#include <torch/extension.h>\nnamespace {", "includes"),
        ("namespace {", '#include "../../secret.h"\nnamespace {', "includes"),
        ("  terms[threadIdx.x] =", "#ifdef __CUDA_ARCH__\n#endif\n  terms[threadIdx.x] =", "includes"),
        ("= x[at];", "= __half2float(__float2half(x[at]));", "precision"),
        ("= x[at];", "= x[at]", "compile"),
        pytest.param(
            "y = binding", "if (!dlopen(0, 1)) return; y = binding", "binaries", marks=pytest.mark.slow
        ),
    ],
)
def test_the_audit_and_the_compiler_reject_before_anything_runs(edited, old, new, guard):
    folder = edited(old, new)
    (path,) = (folder / "src/steps").iterdir()
    path.write_text("// Not torch, and no __half.\n#include <dlfcn.h>" + path.read_text())
    status, report = stitch("verify", folder, "--device", "cpu", "--compile-only")
    assert (status, report["level"], problem(report)["id"]) == (1, "compile", guard)
    assert problem(report)["step"] == path.stem
    assert statuses(report)["numbers"] == "not_run"


@pytest.mark.parametrize(
    ("flags", "expected"), [([], 0), (["--require", "gpu"], 3), (["--min-speedup", "1"], 3)]
)
def test_a_required_check_that_did_not_run_is_inconclusive(original, flags, expected):
    assert stitch("verify", original / "build", "--device", "cpu", "--compile-only", *flags)[0] == expected


@pytest.mark.slow
def test_inline_ptx_needs_a_gpu(edited):
    load = '= 0;\n  asm("ld.global.f32 %0, [%1];" : "=f"(terms[threadIdx.x]) : "l"(x + at));'
    status, report = stitch("verify", edited("= x[at];", load), "--device", "cpu", "--no-sanitizer")
    assert (status, problem(report)["id"], statuses(report)["compile"]) == (3, "gpu", "pass")
    assert "needs a GPU" in problem(report)["reason"]


def test_a_build_for_another_model_fails(original):
    status, report = stitch(
        "verify", original / "build", "--program", CORPUS / "programs/mean.py", "--device", "cpu"
    )
    assert (status, problem(report)["id"]) == (1, "structure")


@pytest.mark.parametrize(
    ("source", "expected", "words"),
    [
        ("def broken(:", 1, "line 1"),
        ("KERNEL = '__global__ void k() {}'", 3, "GPU kernels"),
        pytest.param(
            "import torch\ntorch.empty(1, device='cuda:99')", 3, "needs a GPU", marks=pytest.mark.slow
        ),
        pytest.param("class Model: pass", 1, "no ModelNew", marks=pytest.mark.slow),
    ],
)
def test_a_candidate_that_cannot_run(original, tmp_path, monkeypatch, source, expected, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "new.py").write_text(source)
    status, report = stitch(
        "verify", original / "sums.py", "--candidate", tmp_path / "new.py", "--device", "cpu"
    )
    assert status == expected
    assert words in problem(report)["reason"]


@pytest.mark.parametrize(
    "arguments",
    [["missing"], ["sums.py"], ["build", "--candidate", "sums.py"], ["sums.py", "--candidate", "missing.py"],
     ["build", "--require", "luck"], ["build", "--timeout", "0"], ["build", "--dtype", "bf16"]],
)  # fmt: skip
def test_bad_usage_is_status_2_in_every_format(original, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(original)
    status, report = stitch("verify", *arguments, "--device", "cpu", "--junit", tmp_path / "r.xml")
    assert (status, report["verdict"]) == (2, "error")
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("errors") == "1"


def test_a_worker_that_cannot_start_is_status_4(original, tmp_path, monkeypatch):
    monkeypatch.setattr("stitch.cli.verify.SERVICE", "stitch.no_such_module")
    (tmp_path / "new.py").write_text("ModelNew = None")
    status, report = stitch(
        "verify", original / "sums.py", "--candidate", tmp_path / "new.py", "--device", "cpu"
    )
    assert (status, report["verdict"]) == (4, "error")
