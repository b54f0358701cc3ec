"""Whole builds that share a cache, run out of disk, or are killed."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stitch
from stitch.artifact.folder import open_build
from stitch.driver.store import StoredResult
from stitch.frontend.program.load import ProgramOptions, load_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PROGRAM = Path(__file__).parents[1] / "agents/small_program.py"


def command(target, rows=24):
    flags = ["-o", str(target), "--device", "cpu", "--set", f"rows={rows}"]
    return [sys.executable, "-m", "stitch", "build", str(PROGRAM), *flags]


def start(arguments, cache):
    environment = os.environ | {"STITCH_CACHE": str(cache)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(arguments, cwd=PROGRAM.parents[2], env=environment, **streams)


def assert_whole(target):
    build = open_build(target)
    assert all(map(build.checked, build.manifest.files))
    program = load_program(PROGRAM, ProgramOptions(device="cpu", **build.manifest.options))
    torch.testing.assert_close(stitch.load(target, device="cpu")(*program.args), program.model(*program.args))


def assert_sound(cache):
    """Every published entry can be read to its end."""
    for binary in (*cache.glob("objects/*.o"), *cache.glob("libraries/*.so")):
        done = subprocess.run(["readelf", "--sections", "--symbols", binary], capture_output=True)
        assert (done.returncode, done.stderr) == (0, b""), binary
    for symbols in (*cache.glob("objects/*.json"), *cache.glob("libraries/*.json")):
        json.loads(symbols.read_bytes())
    for result in cache.glob("builds/*.json"):
        StoredResult.model_validate_json(result.read_bytes())


def test_builds_that_start_together_on_an_empty_cache_all_verify(tmp_path):
    jobs = [("first", 24), ("first", 24), ("second", 25)]
    processes = [start(command(tmp_path / name, rows), tmp_path / "cache") for name, rows in jobs]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0], outputs
    assert sum("stored ones" in output for output in outputs) == 1
    assert_whole(tmp_path / "first")
    assert_whole(tmp_path / "second")
    assert_sound(tmp_path / "cache")


def test_kills_at_later_and_later_moments_leave_nothing_corrupt(tmp_path):
    """Each try starts from what the killed ones left, until one has the time to finish."""
    kills = 0
    for rows in (24, 25):
        seconds = 3.0
        while True:
            with start(command(tmp_path / "out", rows), tmp_path / "cache") as process:
                try:
                    output = process.communicate(timeout=seconds)[0]
                    break
                except subprocess.TimeoutExpired:
                    process.kill()
            kills, seconds = kills + 1, seconds * 1.4
            assert_sound(tmp_path / "cache")
            if rows == 25 or (tmp_path / "out").exists():
                assert_whole(tmp_path / "out")
        assert process.returncode == 0, output
        assert_whole(tmp_path / "out")
    assert kills >= 2


def test_a_disk_that_fills_at_any_stage_is_named_and_spoils_nothing(tmp_path):
    """The cache and the build share a small disk, which grows after each failure."""
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    disk = tmp_path / "disk"
    disk.mkdir()
    build = shlex.join([*command(disk / "out"), "--json"])
    script = f"""
        mount -t tmpfs -o size=4k none {disk}
        try() {{ {build} > {tmp_path}/$1.json; }}
        for size in 4k 16k 64k 1m 16m; do mount -o remount,size=$size {disk}; try $size; done
        mount -o remount,size=1g {disk}; try roomy; cp -r {disk}/out {tmp_path}/before
        for spare in 0 40 200; do
            used=$(df -k --output=used {disk} | tail -1)
            mount -o remount,size=$((used + spare))k {disk}; try spare$spare
        done
        cp -r {disk}/. {tmp_path}/after
    """
    with start(["unshare", "--map-root-user", "--mount", "sh", "-c", script], disk / "cache") as process:
        output = process.communicate()[0]
    reports = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert reports.pop("roomy")["verdict"] == "pass" and len(reports) == 8, output
    for name, report in reports.items():
        assert report["error"]["exit_status"] == 4 and "space" in report["error"]["fix"], (name, report)
    assert_sound(tmp_path / "after/cache")
    assert_whole(tmp_path / "after/out")
    assert open_build(tmp_path / "after/out").manifest == open_build(tmp_path / "before").manifest
