"""The profilers' failures and the parsers' arithmetic. The tools and tables here are made up."""

import os
import sqlite3
from contextlib import closing

import pytest

from stitch.profile import ncu, nsys, tools
from stitch.profile.tools import ProfilerError, ToolRunner


@pytest.fixture
def fake_tool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return ToolRunner(tmp_path, timeout=20)

    return install


def test_nsys_is_found_inside_nsight_compute(tmp_path, monkeypatch):
    hidden = tmp_path / "nsight-compute-2025.3.1/host/target-linux-x64/nsys"
    hidden.parent.mkdir(parents=True)
    hidden.touch(0o755)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(tools, "SYSTEM_FOLDERS", ())
    assert tools.find_nsys() == hidden
    with pytest.raises(ProfilerError, match="Install Nsight Compute"):
        tools.find_ncu()


def test_a_missing_importer_library_is_named(fake_tool, tmp_path):
    runner = fake_tool("nsys", f"touch {tmp_path}/nsys.qdstrm")
    with pytest.raises(ProfilerError, match="libdw1"):
        nsys.trace(runner, ["driver"], [])


def test_a_refused_counter_is_explained(fake_tool):
    runner = fake_tool("ncu", "echo '==ERROR== ERR_NVGPUCTRPERM'; exit 1")
    with pytest.raises(ProfilerError, match="not permitted"):
        ncu.collect(runner, ["driver"], ["norm"])


def test_ncu_leaves_the_clocks_alone_and_its_failure_is_quoted(fake_tool, tmp_path):
    runner = fake_tool("ncu", f'echo "$@" > {tmp_path}/arguments; echo no device; exit 1')
    with pytest.raises(ProfilerError, match="no device"):
        ncu.collect(runner, ["driver"], ["norm"])
    arguments = (tmp_path / "arguments").read_text()
    assert "--clock-control none" in arguments and "--nvtx-include norm/ driver" in arguments


def test_a_profiler_is_not_shown_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "made-up")
    monkeypatch.setenv("SOME_SETTING", "plain")
    _, printed = ToolRunner(tmp_path, timeout=20).run("sh", "-c", 'echo "$SOME_SETTING,$SOME_API_KEY"')
    assert printed == "plain,\n"


def test_a_tool_that_hangs_is_ended(tmp_path):
    script = f"echo $$ > {tmp_path}/pid; exec sleep 600"
    with pytest.raises(ProfilerError, match="did not finish"):
        ToolRunner(tmp_path, timeout=1).run("sh", "-c", script)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_work_belongs_to_the_range_of_its_launch_and_overlap_is_no_gap(tmp_path):
    with closing(sqlite3.connect(tmp_path / "made_up.sqlite")) as database:
        database.executescript("""
            CREATE TABLE StringIds (id, value);
            INSERT INTO StringIds VALUES (1, 'cudaLaunch'), (2, 'kernel'), (3, 'stitch call'),
                (4, 'cudaStreamSynchronize');
            CREATE TABLE NVTX_EVENTS (start, end, text, textId);
            INSERT INTO NVTX_EVENTS VALUES (0, 10, 'norm', NULL), (11, 20, 'proj', NULL), (100, 110, NULL, 3);
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, nameId, correlationId);
            INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (1, 2, 1, 1), (12, 13, 1, 2), (101, 102, 1, 3),
                (103, 104, 1, 4), (105, 106, 4, 5), (120, 121, 4, 6);
            CREATE TABLE CUPTI_ACTIVITY_KIND_MEMSET (start, end, correlationId);
            INSERT INTO CUPTI_ACTIVITY_KIND_MEMSET VALUES (15000, 15500, 4);
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, shortName, correlationId);
            INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (15, 1015, 2, 1), (2000, 4000, 2, 2),
                (10000, 15000, 2, 3), (11000, 12000, 2, 3), (17000, 18000, 2, 3);
        """)
    timeline = nsys.read_export(tmp_path / "made_up.sqlite", ["norm", "proj"])
    assert [(launch.step, launch.us) for launch in timeline.launches] == [("norm", 1), ("proj", 2)]
    assert (timeline.span_us, timeline.gap_us, timeline.kernels) == (8, 1.5, 3)
    assert (timeline.copies, timeline.copy_us, timeline.syncs) == (1, 0.5, 1)


def test_a_damaged_export_is_an_explained_failure(tmp_path):
    (tmp_path / "cut.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(ProfilerError, match="could not be read"):
        nsys.read_export(tmp_path / "cut.sqlite", [])


def test_separators_and_missing_metrics_in_the_csv():
    text = f'''==PROF== Connected
"ID","thread Domain:Push/Pop_Range:PL_Type","Kernel Name","{ncu.DURATION}","{ncu.TENSOR_PIPE}"
"","","","ns","%"
"0","7  ""<default domain>:norm_2:none"" ","short","900","1.5"
"1","7  ""<default domain>:norm_2:none"" ","long","1,234,500","n/a"
'''
    counters = ncu.read_csv(text, ["norm", "norm_2"])
    assert {step: (found.kernel, found.metrics) for step, found in counters.items()} == {
        "norm_2": ("long", {ncu.DURATION: 1234500})
    }
