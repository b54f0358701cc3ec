"""The headers that a build carries: which ones a step gets, and that edits to them cannot pass unseen."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from stitch.artifact import headers
from stitch.artifact.folder import open_build
from stitch.cli import app
from stitch.errors import UsageError
from stitch.planning.stored import read_plan
from stitch.toolchain.library import compile_library
from stitch.toolchain.objects import CompilerPool
from stitch.verify.integrity.audit import audit_sources
from tests.artifact.test_release import BUILD
from tests.runtime.handmade import tally_plan, tally_steps, write_sources


@pytest.fixture
def build(tmp_path):
    """The release's, carrying its headers."""
    copy = shutil.copytree(BUILD, tmp_path / "build")
    headers.write_headers(headers.format_1_headers(), copy / "src")
    return copy


def append(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)


def test_every_header_is_recorded_as_shipped():
    assert not headers.unrecorded_headers(), "run `python -m stitch.artifact.headers`"


def test_carried_headers_share_the_objects_of_installed_ones(tmp_path, monkeypatch):
    src = write_sources(tmp_path, tally_plan(), tally_steps())
    plain = compile_library(src, None, "sm_90", "host")
    headers.write_headers(headers.installed_headers(), src)
    monkeypatch.setattr(CompilerPool, "run", lambda *_: pytest.fail("a compiler ran"))
    assert compile_library(src, None, "sm_90", "host") == plain


def test_a_step_written_for_the_installed_headers_compiles_beside_older_steps(build):
    step = "#include <stitch/step.cuh>\n#include <stitch/common/vec.cuh>\nvoid f() { stitch::pdl_wait(); }\n"
    (build / "src/steps/extra.cu").write_text(step)
    assert "stitch/hopper/attention.cuh" in compile_library(build / "src", None, "sm_90", "host").not_run


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("stitch/vec.cuh", "#include <torch/torch.h>\n", "includes <torch/torch.h>"),
        ("stitch/step.cuh", "// It has always tested __CUDA_ARCH__.\n", "tests __CUDA_ARCH__"),
        ("stitch/new.cuh", "#if __has_include(<stitch/plain_matmul.h>)\n", "tests __has_include"),
        ("host/cuda_runtime.h", "", "could hide a header"),
    ],
)
def test_an_edited_header_is_audited(build, name, text, reason):
    plan = read_plan(build)
    assert audit_sources(build / "src", plan).status == "pass"
    append(build / "src/include" / name, text)
    check = audit_sources(build / "src", plan)
    assert check.status == "fail" and name in check.reason and reason in check.reason


def test_a_shipped_header_under_another_name_is_an_edit(build):
    include = build / "src/include"
    shutil.copy(include / "host/stitch/plain_matmul.h", include / "host/stitch/loops.cuh")
    assert headers.edited_headers(build / "src") == ["host/stitch/loops.cuh"]


@pytest.mark.parametrize(
    "name",
    ["host/stitch/plain_attention.h", pytest.param("stitch/hopper/wgmma.cuh", marks=pytest.mark.slow)],
)
def test_a_cpu_cannot_vouch_for_an_edited_twin_or_for_edited_code_behind_one(build, name):
    append(build / "src/include" / name, "// edited\n")
    result = CliRunner().invoke(app, ["verify", str(build), "--device", "cpu", "--no-sanitizer", "--json"])
    (check,) = (check for check in json.loads(result.stdout)["checks"] if check["status"] == "inconclusive")
    assert result.exit_code == 3 and name in check["reason"]


def test_loading_refuses_a_header_that_the_manifest_lacks(build):
    with pytest.raises(UsageError, match="is no part of this build"):
        open_build(build).check_sources()
