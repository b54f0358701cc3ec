import json
import shutil
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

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
