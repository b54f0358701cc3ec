"""`stitch doctor`, `stitch cache`, and names that are misspelt."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stitch.cli import app
from stitch.report import doctor
from stitch.toolchain import cache

PROGRAM = Path(__file__).parents[1] / "agents/small_program.py"


def stitch(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def checks(result):
    return {check["id"]: check for check in json.loads(result.stdout)["checks"]}


def test_the_cache_is_shown_against_its_limit_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE", str(tmp_path))
    monkeypatch.setenv("STITCH_CACHE_GB", "2")
    (tmp_path / "a.o").write_bytes(bytes(3_000_000))
    cache.publish(tmp_path / "a.o", cache.section("objects") / "a.o")
    (mine := tmp_path / "objects/mine.txt").write_text("not an entry")
    assert stitch("cache").stdout == f"objects: 3.0 MB in 1 item\ntotal: 3.0 MB of 2.00 GB, at {tmp_path}\n"
    said = stitch("cache", "--clear").stdout
    assert "Removed 3.0 MB" in said and "Left 1 item" in said
    assert list(checks(stitch("cache", "--json"))) == ["total"] and mine.exists()


def test_junit_replaces_an_earlier_report_and_no_other_file(tmp_path):
    (mine := tmp_path / "model.py").write_text("mine")
    assert (
        "not a JUnit report" in stitch("verify", mine, "--junit", mine).stderr and mine.read_text() == "mine"
    )
    (report := tmp_path / "report.xml").write_text("<testsuites/>")
    assert stitch("verify", mine, "--junit", report).exit_code == 2 and "not a build" in report.read_text()


@pytest.mark.parametrize(
    ("admins_only", "rights", "status"),
    [(1, "a80425fb", "not_run"), (1, "1ffffffffff", "pass"), (0, "0", "pass")],
)
def test_doctor_knows_whether_ncu_may_read_counters(tmp_path, monkeypatch, admins_only, rights, status):
    texts = {
        "DRIVER_SETTINGS": f"RmProfilingAdminOnly: {admins_only}\n",
        "OWN_STATUS": f"CapEff:\t{rights}\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(doctor, name, tmp_path / name)
    monkeypatch.setattr(doctor, "find_ncu", lambda: Path("ncu"))
    found = checks(stitch("doctor", "--json"))
    assert found["ncu"]["status"] == status
    assert all(check["advice"] for check in found.values() if check["status"] != "pass")


@pytest.mark.parametrize(
    ("arguments", "config", "wrong", "right"),
    [
        (["biuld", PROGRAM], "", "biuld", "build"),
        (["build", PROGRAM, "--budgit", 1], "", "--budgit", "--budget"),
        (["build", PROGRAM, "--set", "row=1"], "", "row", "Did you mean rows"),
        (["verify", PROGRAM.parent, "--require", "sanitiser"], "", "sanitiser", "Did you mean sanitizer"),
        (["doctor", "--llm-config"], "modle: m", "modle", "Did you mean model"),
        (["doctor", "--llm-config"], "model: m\ncodr: {model: c}", "codr", "Did you mean coder"),
        (["doctor", "--llm-config"], "coder: {model: m, base-url: u}", "base-url", "Did you mean base_url"),
        (["doctor", "--llm-config"], "model: m\nbudget: {turn: 1}", "turn", "Did you mean turns"),
        (["plan"], PROGRAM.read_text() + "def get_dynamic_shape(): ...", "shape,", "mean get_dynamic_shapes"),
    ],
)
def test_a_misspelt_name_is_given_with_the_nearest_right_one(tmp_path, arguments, config, wrong, right):
    (tmp_path / "file").write_text(config)
    result = stitch(*arguments, *([tmp_path / "file"] if config else []))
    assert result.exit_code == 2 and wrong in result.stderr and right in result.stderr
