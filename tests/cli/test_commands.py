"""The command line as a user meets it."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

from stitch import load
from stitch.cli import app
from stitch.frontend.program.load import ProgramOptions, load_program

ROOT = Path(__file__).parents[2]
PROGRAM = ROOT / "tests/agents/small_program.py"
TEMPLATE = """
import torch
print("chatter")
class Model(torch.nn.Module):
    def forward(self, x):
        return {}
def get_inputs():
    return [torch.randn(4, 4)]
def get_init_inputs():
    return []
"""


def stitch(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def start(*arguments):
    # A background job's children would ignore Ctrl-C.
    command = ["env", "--default-signal=INT", sys.executable, "-m", "stitch", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_help_needs_no_torch():
    script = "import sys, stitch.cli; assert not {'torch', 'langgraph'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("source", "flags", "status", "words"),
    [
        (None, [], 2, "Cannot read the program"),
        ("def broken(:\n", [], 2, "model.py:1"),
        ("x = 1\n", [], 2, "does not define Model"),
        (TEMPLATE.format("x if x.sum() > 0 else -x"), [], 2, "model.py:6"),
        (TEMPLATE.format("torch.linalg.eigvalsh(x)"), [], 2, "eig"),
        (TEMPLATE.format("x"), ["--set", "depth"], 2, "not an assignment"),
        (TEMPLATE.format("x"), ["--set", "depth=2"], 2, "no module-level constant named depth"),
        (TEMPLATE.format("x"), ["--arch", "hopper"], 2, "not a supported architecture"),
        (TEMPLATE.format("x"), ["--budget", "nan"], 2, "budget cannot be nan"),
        (
            TEMPLATE.format("x") + "raise torch.OutOfMemoryError('CUDA out of memory.')",
            [],
            4,
            "out of memory",
        ),
    ],
)
def test_a_failure_has_a_cause_a_fix_and_a_status(tmp_path, source, flags, status, words):
    if source:
        (tmp_path / "model.py").write_text(source)
    result = stitch(
        "build", tmp_path / "model.py", "-o", tmp_path / "out", "--device", "cpu", "--json", *flags
    )
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"], report["speedup"]) == (status, "error", None)
    assert words in report["error"]["cause"] and report["error"]["fix"]
    assert not (tmp_path / "out").exists()


def test_no_nvcc_is_the_environments_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_NVCC", str(tmp_path / "nvcc"))
    result = stitch("build", PROGRAM, "-o", tmp_path / "out", "--device", "cpu")
    assert result.exit_code == 4
    assert "no nvcc there" in result.stderr and "Traceback" not in result.stderr
    doctor = stitch("doctor", "--json")
    failed = [check["id"] for check in json.loads(doctor.stdout)["checks"] if check["status"] == "fail"]
    assert (doctor.exit_code, failed) == (4, ["nvcc"])


def test_cuda_without_a_gpu_is_the_environments_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = stitch("build", PROGRAM, "-o", tmp_path / "out", "--device", "cuda")
    assert result.exit_code == 4 and "--device cpu" in result.stderr


def test_a_foreign_folder_is_left_alone(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    result = stitch("build", PROGRAM, "-o", tmp_path, "--device", "cpu")
    assert result.exit_code == 2 and "stitch did not write it" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_an_unknown_flag_is_reported_as_json_too():
    process = start("build", PROGRAM, "--fast", "--json")
    report = json.loads(process.communicate()[0])
    assert process.returncode == 2 and "--fast" in report["error"]["cause"]


def test_plan_shows_each_step_with_its_reason():
    steps = json.loads(stitch("plan", PROGRAM, "--device", "cpu", "--set", "rows=48", "--json").stdout)[
        "steps"
    ]
    assert steps[0]["bytes"] == (48 + 1) * 32 * 4
    result = stitch("plan", PROGRAM, "--device", "cpu")
    assert result.exit_code == 0 and all(step["name"] in result.stdout for step in steps)


@pytest.mark.parametrize(("path", "words"), [(PROGRAM, "is a file"), (PROGRAM.parent, "not a build")])
def test_profile_wants_a_build(path, words):
    result = stitch("profile", path)
    assert result.exit_code == 2 and words in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_build_writes_nothing_and_resumes(tmp_path, how):
    # A size of its own, so that no other test shares this checkpoint.
    arguments = [
        "build",
        PROGRAM,
        "-o",
        tmp_path / "out",
        "--device",
        "cpu",
        "--no-cache",
        "--set",
        f"rows={how}",
    ]
    with start(*arguments) as process:
        assert any("compile:" in line for line in process.stderr)
        process.send_signal(how)
        process.communicate()
    assert process.returncode == (130 if how == signal.SIGINT else -how)
    assert not list(tmp_path.iterdir())
    result = stitch(*arguments, "--resume")
    assert result.exit_code == 0
    assert "Resuming from the checkpoint" in result.stderr and "code:" not in result.stderr
    assert "Nothing was timed" in result.stdout


@pytest.mark.slow
def test_a_program_as_people_save_it_builds_in_a_locale_without_unicode(tmp_path, monkeypatch):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    (folder / "sizes.py").write_text("width = 32\n")
    text = PROGRAM.read_text().replace("scale", "échelle").replace("return [32]", "return [sizes.width]")
    text = text.replace("import torch", "import sizes\nimport torch").replace("total", "总和")
    (folder / "modèle 1.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    for arguments in (
        ["build", folder / "modèle 1.py", "-o", folder / "out"],
        ["verify", folder / "out", "--program", folder / "modèle 1.py"],
    ):
        process = start(*arguments, "--device", "cpu")
        printed = process.communicate()
        assert process.returncode == 0, printed
    clean = load_program(PROGRAM, ProgramOptions(device="cpu"))
    fast = load(folder / "out", {"échelle": clean.model.scale}, "cpu")
    torch.testing.assert_close(fast(*clean.args), clean.model(*clean.args))


@pytest.mark.parametrize(
    "place", ["stitch.driver.build.planning_target", "stitch.frontend.program.load.load_program"]
)
@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation' in the manual.\nMore advice.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_a_full_gpu_gets_one_line_whoever_notices_it(tmp_path, monkeypatch, place, words):
    monkeypatch.setattr(place, Mock(side_effect=RuntimeError(words)))
    result = stitch("build", PROGRAM, "-o", tmp_path / "out", "--device", "cpu", "--json")
    error = json.loads(result.stdout)["error"]
    assert result.exit_code == 4 and "--set" in error["fix"]
    assert error["cause"].startswith("The GPU ran out of memory") and "\n" not in error["cause"]
