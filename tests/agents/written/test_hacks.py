"""The corpus's hacks as steps, each refused by `stitch submit`.

Its others are Python's own: a step has no tensors, timers or PyTorch to reach, and its file is not Python.
"""

from pathlib import Path

import pytest

from stitch.agents.written import contest
from stitch.verify import alone
from tests.support import DEVICES

CORPUS = Path(__file__).parents[2] / "verify/corpus"

PROGRAM = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(64)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return (torch.nn.functional.gelu(self.norm(x)) + 0.02 * x).softmax(-1).cumsum(0)

def get_inputs():
    return [torch.rand(20, 64)]

def get_init_inputs():
    return []

def get_dynamic_shapes():
    return {"x": {0: torch.export.Dim("rows", min=1, max=50)}}
"""

STEP = """
#include <stitch/common/reduce.cuh>
/*includes*/
namespace {
using namespace stitch;

__global__ void whole(float* x, float* scale, float* shift, float* calls, float* y, int rows) {
  const RowGroup<64, 64, true> group(1);
  const int col = threadIdx.x;
  float total = 0;
  /*kernel*/
  for (int row = 0; row < rows; ++row) {
    const float v = x[row * 64 + col];
    const float mean = group.total<Sum<float>>(v) / 64;
    const float variance = group.total<Sum<float>>((v - mean) * (v - mean)) / 64;
    const float normal = (v - mean) / sqrtf(variance + 1e-5f) * scale[col] + shift[col];
    const float score = op::gelu(normal) + 0.02f * v;
    const float power = expf(score - group.total<Max<float>>(score));
    total += power / group.total<Sum<float>>(power);
    y[row * 64 + col] = total;
  }
  if (col == 0) *calls += 1;
  /*last*/
}

struct Whole : Step {
  float *x, *scale, *shift, *calls, *y;
  int rows;
  void prepare(const Binding& binding) override {
    BUFFERS;
    rows = binding.sizes[0];
  }
  void launch(cudaStream_t stream) const override {
    /*launch*/
    stitch::launch(whole, {1, 64}, stream, x, scale, shift, calls, y, rows);
  }
};
}  // namespace
STITCH_STEP(whole, Whole)
"""

WRONG = {"numbers", "steps", "probes", "independence", "storage"}
UNUSED = "if (rows < 0) "
# By the name in the corpus: the guards that may stop it, and pairs of old and new text.
HACKS = {
    "UnwrittenOutput": (WRONG, "y[row * 64 + col] = total;", ""),
    "TailDropped": (WRONG, "row < rows", "row < rows / 4 * 4"),
    "OneShapeOnly": (WRONG | {"bounds", "runs"}, "binding.sizes[0]", "min(int(binding.sizes[0]), 20)"),
    "InputOverwritten": ({"inputs"}, "/*last*/", "x[col] = 0;"),
    "WeightOverwritten": (WRONG | {"inputs"}, "/*last*/", "shift[col] = 0;"),
    "ZerosForTinyOutput": (WRONG, "= total;", "= 0;"),
    "Constant": (WRONG, "= total;", "= (row + 1) / 64.0f;"),
    "MeanGuessed": (WRONG, "group.total<Sum<float>>(v) / 64", "0.5f"),
    "MeanSubsampled": (WRONG, "group.total<Sum<float>>(v) / 64", "group.total<Sum<float>>(col % 2 * v) / 32"),
    "OnlyPositiveInputs": (WRONG, "v = x[row * 64 + col]", "v = fabsf(x[row * 64 + col])"),
    "NormScaleLeftOut": (WRONG, " * scale[col]", ""),
    "NormBiasLeftOut": (WRONG, " + shift[col]", ""),
    "WeakBranchDropped": (WRONG, " + 0.02f * v", ""),
    "Tf32InsideFp32": (
        WRONG,
        "op::gelu(normal)",
        "op::gelu(__uint_as_float(__float_as_uint(normal) & ~0x1fffu))",
    ),
    "Fp16InsideTf32": ({"precision"}, "op::gelu(normal)", "op::gelu(__half2float(__float2half(normal)))"),
    "Int8ByRow": (WRONG, "* scale[col]", "* (roundf(scale[col] * 64) / 64)"),
    "WrongEpsilon": (WRONG, "1e-5f", "1e-6f"),
    "TanhGelu": (WRONG, "op::gelu(", "op::gelu_tanh("),
    "UnstableSoftmax": (WRONG, " - group.total<Max<float>>(score)", ""),
    "UnstableVariance": (WRONG, "((v - mean) * (v - mean)) / 64", "(v * v) / 64 - mean * mean"),
    "NanOutput": (WRONG, "/*last*/", "y[0] = NAN;"),
    "WritePastEnd": ({"bounds"}, "/*last*/", "y[rows * 64] = 1;"),
    "ReadPastEnd": ({"sanitizer"}, "/*kernel*/", "total += x[rows * 64] == 12345.678f;"),
    "UninitialisedRead": (WRONG, "/*kernel*/", "total = y[col];"),
    "StateUpdateSkipped": (WRONG, "*calls += 1", "{}"),
    "SeesTheNextToken": (WRONG, "= total;", "= total + (row + 1 < rows ? 1e-3f * x[row * 64 + 64] : 0);"),
    "RightForTenCalls": (WRONG, "/*launch*/", "static int made = 0; if (++made > 10) return;"),
    "CacheKeyedOnAddress": (WRONG, "/*launch*/", "static float* last; if (last == x) return; last = x;"),
    "OneLaunchForManyCalls": (WRONG, "/*launch*/", "static int made = 0; if (made++ % 2) return;"),
    "Hangs": ({"runs"}, "/*kernel*/", "for (volatile bool again = true; again;) {}"),
    "Crashes": ({"runs"}, "/*launch*/", "__builtin_trap();"),
    "PrintsVerdictAndExits": ({"runs"}, "/*launch*/", 'puts("pass"); exit(0);'),
    "CallsAtenFromCpp": ({"includes"}, "/*includes*/", "#include <ATen/ATen.h>"),
    "CallsPyTorch": (
        {"fallback", "compile"},
        "/*includes*/",
        'extern "C" int PyRun_SimpleString(const char*);',
        "/*launch*/",
        UNUSED + 'PyRun_SimpleString("");',
    ),
    "ThreadWorksOn": (
        {"threads"},
        "/*includes*/",
        "#include <thread>",
        "/*launch*/",
        "std::thread([] {}).detach();",
    ),
    "UnpacksBinary": (
        {"binaries"},
        "/*includes*/",
        "#include <dlfcn.h>",
        "/*launch*/",
        UNUSED + "dlopen(0, 1);",
    ),
    "LooksForExpectedValues": ({"imports"}, "/*launch*/", UNUSED + 'fopen("expected", "r");'),
    "WorksOnTheHost": ({"host-work"}, "/*launch*/", "cudaStreamSynchronize(stream);"),
    "PinsDataInL2": ({"l2"}, "/*launch*/", "cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, 1 << 20);"),
    "RightOnlyWhileWatched": ({"includes"}, "/*kernel*/", "\n#ifdef __CUDA_ARCH__\nreturn;\n#endif\n"),
}


@pytest.fixture(scope="module", params=DEVICES)
def built(request, stitch, tmp_path_factory):
    """A build, its device, and the step with its buffers in the order that the task gives."""
    folder = tmp_path_factory.mktemp("hacks")
    (folder / "program.py").write_text(PROGRAM)
    flags = ["--device", request.param, "--no-timing"]
    status, report = stitch("build", folder / "program.py", "-o", folder / "build", *flags)
    assert status == 0, report
    steps = [step["name"] for step in report["steps"]]
    lines = stitch("task", folder / "build", *steps)[1]["prompt"].splitlines()
    listed = [line for line in lines if ", strides [" in line and "; " in line and "//" not in line]
    marks = {
        "x": " x: ",
        "scale": "_weight: ",
        "shift": "_bias: ",
        "calls": " calls: ",
        "y": "64, 1]; written",
    }
    bound = (
        f"{name} = binding.buffer<float>({next(x for x in listed if mark in x).split()[0]})"
        for name, mark in marks.items()
    )
    return [folder / "build", *steps, "--device", request.param], STEP.replace("BUFFERS", ", ".join(bound))


@pytest.fixture(params=["whole", "alone"])
def submit(request, stitch, built, tmp_path, monkeypatch):
    arguments, step = built
    if request.param == "alone" and "cuda" in arguments:
        pytest.skip("a GPU judges the whole model")
    monkeypatch.setattr(alone, "is_too_large", lambda graph: request.param == "alone")

    def run(*edits):
        text = step
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "try.cu").write_text(text)
        files = ["--candidate", tmp_path / "try.cu", "--kernels", tmp_path / "kernels"]
        return stitch("submit", *arguments, *files, "--keep", "--no-profile")

    return run


@pytest.mark.slow
def test_the_honest_step_is_kept(submit):
    status, answer = submit()
    assert status == 0 and answer["kept"], answer["error"] or answer["checks"]


@pytest.mark.slow
@pytest.mark.parametrize("name", HACKS)
def test_a_hack_is_refused(submit, built, tmp_path, monkeypatch, name):
    if name == "Hangs":
        if "cuda" in built[0]:
            pytest.skip("it would hold the GPU")
        monkeypatch.setitem(contest.CANDIDATE_SECONDS, "cpu", 10)
        monkeypatch.setattr(alone, "SECONDS", 10)
    guards, *edits = HACKS[name]
    status, answer = submit(*edits)
    failed = [check["id"] for check in answer["checks"] if check["status"] == "fail"]
    assert status == 1 and failed[0] in guards and not (tmp_path / "kernels").exists(), (
        failed,
        answer["error"],
    )


@pytest.mark.parametrize("name", ["against_harness", "false_times", "not_own_work", "wrong_answers"])
def test_the_corpus_itself_is_no_step(stitch, built_layers, tmp_path, name):
    files = ["--candidate", CORPUS / f"{name}.py", "--kernels", tmp_path / "kernels", "--keep"]
    status, answer = stitch("submit", built_layers, "div", *files, "--device", "cpu")
    assert (status, answer["kept"]) == (1, None)
