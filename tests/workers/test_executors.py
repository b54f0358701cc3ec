import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

import stitch
from stitch.cli import app
from stitch.workers import cluster
from stitch.workers.cluster import open_executor
from stitch.workers.executors import Job, JobLost
from tests.rubrics.examples import FUNCTION, RIGHT, WRONG


def chore(name, limit=120, **payload):
    return Job(f"tests.workers.chores:{name}", payload, limit)


@contextmanager
def dask(workers):
    from distributed import LocalCluster

    addresses = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        **addresses,
    ) as made:
        yield made


@pytest.fixture(params=["local", "dask"])
def executor(request):
    if request.param == "local":
        with closing(open_executor(None, 2)) as made:
            yield made
    else:
        with dask(2) as running, closing(open_executor(running.scheduler_address)) as made:
            yield made


@pytest.mark.slow
def test_a_death_or_a_hang_costs_one_job_and_measuring_takes_turns(executor):
    assert executor.slots == 2
    dying, hanging = executor.submit(chore("die")), executor.submit(chore("sleep", 1, seconds=600))
    with pytest.raises(JobLost, match="status 9"):
        dying.result()
    with pytest.raises(JobLost, match="deadline"):
        hanging.result()
    assert [job.result() for job in [executor.submit(chore("sleep", seconds=2)) for _ in "ab"]] == [
        "woke"
    ] * 2
    jobs = [executor.submit(chore("measure", at=time.time() + 1)) for _ in "ab"]
    earlier, later = sorted(job.result() for job in jobs)
    assert earlier[1] <= later[0] < earlier[1] + 0.25


@pytest.mark.slow
def test_a_process_is_kept_until_close_ends_its_job():
    with closing(open_executor(None, 1)) as local:
        process = local.submit(chore("whose")).result()
        assert local.submit(chore("whose")).result() == process
        sleeping = local.submit(chore("sleep", seconds=600))
        time.sleep(0.5)
    assert isinstance(sleeping.exception(), JobLost) and not Path(f"/proc/{process}").exists()


@pytest.mark.slow
def test_jobs_of_one_affinity_keep_to_one_process():
    with closing(open_executor(None, 2)) as local:
        first = {key: local.submit(replace(chore("whose"), affinity=key)) for key in "ab"}
        first = {key: job.result() for key, job in first.items()}
        later = [local.submit(replace(chore("whose"), affinity=key)).result() for key in "bbaab"]
    assert first["a"] != first["b"] and later == [first[key] for key in "bbaab"]


@pytest.mark.slow
def test_a_process_that_a_job_has_spoilt_takes_no_other():
    def process_of(name, clean_up="stitch.bench.child:clean_up"):
        return local.submit(replace(chore(name), clean_up=clean_up)).result()

    with closing(open_executor(None, 1)) as local:
        first = process_of("whose")
        assert process_of("double_by_default") == first
        second = process_of("whose", clean_up="tests.workers.chores:die")
        assert first != second != process_of("whose")


@pytest.mark.slow
def test_a_cluster_that_loses_every_worker_does_not_hold_the_run(monkeypatch):
    monkeypatch.setattr(cluster, "SECONDS_WITHOUT_WORKERS", 2)
    with dask(1) as running, closing(open_executor(running.scheduler_address)) as remote:
        sleeping = remote.submit(chore("sleep", seconds=600))
        threading.Timer(1, running.scale, [0]).start()
        with pytest.raises(JobLost):
            sleeping.result(90)


@pytest.mark.slow
def test_a_reward_and_a_suite_run_on_a_cluster(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "agents/small_program.py", tmp_path)
    with dask(1) as running:
        address = running.scheduler_address
        with stitch.Reward(device="cpu", cluster=address) as reward:
            assert [x.reward for x in reward([FUNCTION] * 2, [RIGHT, WRONG])] == [pytest.approx(1.95), 0]
        flags = [
            "--results",
            str(tmp_path / "results.json"),
            "--device",
            "cpu",
            "--json",
            "--cluster",
            address,
        ]
        result = CliRunner().invoke(app, ["bench", str(tmp_path), *flags])
    assert [entry["verdict"] for entry in json.loads(result.stdout)["programs"]] == ["pass"]


@contextmanager
def dask_processes(folder, workers):
    """A scheduler and workers as users start them, on loopback. Gives the address and the workers."""

    def start(*arguments):
        options = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        command = [sys.executable, "-m", "dask", *arguments, *options, "--scheduler-file", folder / "at.json"]
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        start("scheduler", "--port", "0")
        started = [start("worker", "--no-nanny", "--nthreads", "1") for _ in range(workers)]
        from distributed import Client

        with Client(scheduler_file=str(folder / "at.json"), set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=240)
            address = client.scheduler.address
        yield address, started


@pytest.mark.slow
def test_a_batch_is_scored_whole_though_a_dask_worker_is_killed_midway(tmp_path):
    # The first process to load this program says who it is, and stays until its worker is gone.
    trap = tmp_path / "first"
    stalls = f"""\
import os, time
try:
    os.symlink(str(os.getpid()), {str(trap)!r})
    time.sleep(600)
except FileExistsError:
    pass
"""
    task = FUNCTION.model_copy(update={"program": stalls + FUNCTION.program})
    lines = [task.model_copy(update={"completion": x}).to_json() for x in (RIGHT, WRONG, f"{RIGHT};")]
    (tmp_path / "batch.jsonl").write_text("\n".join(lines))
    with dask_processes(tmp_path, 2) as (address, workers), ThreadPoolExecutor(1) as background:
        flags = ["--batch", str(tmp_path / "batch.jsonl"), "--cluster", address, "--device", "cpu", "--json"]
        scoring = background.submit(CliRunner().invoke, app, ["score", *flags])
        while not trap.is_symlink() and not scoring.done():
            time.sleep(0.05)
        job = psutil.Process(int(os.readlink(trap)))
        (busy,) = (worker for worker in workers if worker.pid in [x.pid for x in job.parents()])
        busy.kill()
        report = json.loads(scoring.result().stdout)
        assert [score["reward"] for score in report["scores"]] == pytest.approx([1.95, 0, 1.95])
        assert not psutil.wait_procs([job], timeout=30)[1]
