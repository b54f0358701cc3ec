"""Whole builds through the shim: with scripted replies, and with one real model that is too weak to help."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stitch.cli import app

PROGRAM = Path(__file__).parents[1] / "small_program.py"
FOREIGN_PROGRAM = Path(__file__).parents[2] / "driver/foreign_program.py"
KEY = "sk-made-up-for-this-test"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def stitch(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def arguments_for(tmp_path, url, config, model="scripted", program=PROGRAM):
    (tmp_path / "llm.yaml").write_text(config)
    flags = ["--llm", model, "--base-url", url, "--llm-config", tmp_path / "llm.yaml"]
    return ["build", program, "-o", tmp_path / "out", "--device", "cpu", *flags]


def current_source(old="", new=""):
    """A reply that is the prompt's own source with one change."""

    def reply(prompt):
        source = re.search(r"## The current source\n\n```cuda\n(.*?)```", prompt, re.DOTALL)[1]
        assert old in source
        return f"```cuda\n{source.replace(old, new)}```"

    return reply


@pytest.mark.slow
def test_a_fallback_a_compile_error_and_a_wrong_result_are_rejected_and_repaired(
    server, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script["coder"] = [
        current_source("namespace {", "#include <ATen/ATen.h>\nnamespace {"),
        current_source("namespace {", "namespace { undeclared_type x;"),
        current_source("16.0f", "15.0f"),
        current_source(),
    ]
    result = stitch(
        *arguments_for(tmp_path, server.url, "planner: built-in\nverifier: built-in\nbudget: {turns: 5}")
    )
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "out/report.json").read_text())
    failures = [round_["measurements"][0]["failure"] for round_ in report["rounds"][1:]]
    assert "ATen" in failures[0] and "undeclared_type" in failures[1] and "float64 gives" in failures[2]
    assert failures[3] == "" and {step["author"] for step in report["steps"]} == {"built-in"}
    assert "3 rejected and 0 in the build" in result.stdout

    prompts = server.prompts("coder")
    assert "undeclared_type" in prompts[2].rpartition("## Your task")[2]
    finding = prompts[3].rpartition("## Your task")[2]
    quoted = re.search(r"float64 gives (\S+)", failures[2])[1]
    assert "times its bound" in finding and quoted not in prompts[3]
    assert len((tmp_path / "out/exchanges.jsonl").read_text().splitlines()) == 5
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def elementwise(source, expression):
    """A step of the foreign program, whose result is 32 by `rows`."""
    result = 1 if source == "bessel_j0" else 2
    return f"""```cuda
// Strategy: a thread an element
#include <stitch/step.cuh>
#include <math.h>
namespace {{
__global__ void kernel(const float* x, const float* y, float* result, int rows) {{
  const int row = blockIdx.x, at = threadIdx.x * rows + row;
  result[at] = {expression};
}}
struct Written : stitch::Step {{
  float *x, *y, *result;
  int rows;
  void prepare(const stitch::Binding& binding) override {{
    x = binding.buffer<float>(0), y = binding.buffer<float>(1), result = binding.buffer<float>({result});
    rows = binding.sizes[0];
  }}
  void launch(cudaStream_t stream) const override {{
    stitch::launch(kernel, {{dim3(rows), 32}}, stream, x, y, result, rows);
  }}
}};
}}
STITCH_STEP({source}, Written)
```"""


@pytest.mark.slow
def test_the_coder_writes_ops_that_stitch_lacks_and_is_judged_by_pytorchs_result(server, tmp_path):
    server.script["coder"] = [
        current_source(),
        elementwise("bessel_j0", "j1f(x[row * 32 + threadIdx.x])"),
        elementwise("bessel_j0", "j0f(x[row * 32 + threadIdx.x])"),
        elementwise("nextafter", "nextafterf(x[at], y[at])"),
    ]
    config = "planner: built-in\nverifier: built-in\nbudget: {turns: 5}"
    result = stitch(*arguments_for(tmp_path, server.url, config, program=FOREIGN_PROGRAM))
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "out/report.json").read_text())
    failures = [round_["measurements"][0]["failure"] for round_ in report["rounds"][1:]]
    assert "leave its work to PyTorch" in failures[0] and "float64 gives" in failures[1]
    assert failures[2:] == ["", ""] and not report["fallbacks"]
    assert {step["author"] for step in report["steps"]} == {"scripted"}
    assert "bessel_j0.default(x0)" in server.prompts("coder")[0]

    verified = stitch("verify", tmp_path / "out", "--program", FOREIGN_PROGRAM, "--device", "cpu")
    assert verified.exit_code == 0, verified.output


@pytest.mark.slow
def test_an_op_that_the_coder_could_not_write_never_stays_in_pytorch_unasked(server, tmp_path):
    config = "planner: built-in\nverifier: built-in\nbudget: {turns: 2}"
    result = stitch(*arguments_for(tmp_path, server.url, config, program=FOREIGN_PROGRAM))
    assert result.exit_code == 2 and not (tmp_path / "out").exists()
    assert "wrote no right file" in result.stderr and "foreign_program.py:9" in result.stderr


def test_a_wrong_model_name_fails_before_anything_is_compiled(server, tmp_path):
    server.script["greeting"] = [(404, "no such model")]
    result = stitch(*arguments_for(tmp_path, server.url, "planner: built-in"))
    assert result.exit_code == 2 and "no such model" in result.stderr and "compile:" not in result.stderr


@pytest.mark.slow
def test_a_kill_and_resume_repeat_no_paid_request(server, tmp_path):
    asked, killed = threading.Event(), threading.Event()

    def never_delivered(prompt):
        asked.set()
        killed.wait(60)
        return ""

    server.script["planner"] = ["paid for", never_delivered, "after the kill"]
    arguments = arguments_for(tmp_path, server.url, "budget: {turns: 2}")
    with subprocess.Popen([sys.executable, "-m", "stitch", *arguments], cwd=PROGRAM.parents[2]) as process:
        assert asked.wait(300)
        process.kill()
    killed.set()
    assert stitch(*arguments, "--resume").exit_code == 0
    exchanges = map(json.loads, (tmp_path / "out/exchanges.jsonl").read_text().splitlines())
    assert [exchange["reply"] for exchange in exchanges] == ["paid for", "after the kill"]
    assert len(server.requests) == 3


@pytest.fixture
def real_server(monkeypatch):
    for package in ("fastapi", "uvicorn", "accelerate"):
        pytest.importorskip(package, reason="needs the `serve` extra")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", REAL_MODEL, "--device", "cpu"]
    process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], start_new_session=True)
    try:
        while True:
            assert process.poll() is None, "the server ended"
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            except OSError:
                time.sleep(1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.slow
def test_a_real_model_that_cannot_help_does_no_harm(real_server, tmp_path):
    config = "max_tokens: 48\nmax_prompt_tokens: 2500\nbudget: {turns: 3}"
    result = stitch(*arguments_for(tmp_path, real_server, config, REAL_MODEL))
    assert result.exit_code == 0, result.output
    exchanges = [json.loads(line) for line in (tmp_path / "out/exchanges.jsonl").read_text().splitlines()]
    assert [exchange["role"] for exchange in exchanges] == ["planner", "planner", "coder"]
    assert all(exchange["output_tokens"] and not exchange["error"] for exchange in exchanges)
    assert "was refused" in result.stdout and "1 rejected and 0 in the build" in result.stdout


@pytest.mark.parametrize(("reply", "status"), [("Ready.", 0), ((401, "bad key"), 4), ((503, "loading"), 4)])
def test_doctor_tries_the_model(server, tmp_path, reply, status):
    server.script["greeting"] = [reply]
    (tmp_path / "llm.yaml").write_text(f"coder: {{model: scripted, base_url: '{server.url}'}}")
    result = stitch("doctor", "--llm-config", tmp_path / "llm.yaml", "--json")
    (check,) = (check for check in json.loads(result.stdout)["checks"] if check["id"] == "coder")
    assert result.exit_code == status and len(server.requests) == 1
    assert reply[1] in check["reason"] and check["advice"] if status else "answered" in check["reason"]
