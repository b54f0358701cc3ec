import json
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from stitch.frontend.program.source import run_source
from stitch.workers.channel import Channel, ProtocolError
from stitch.workers.process import WINDOW_BYTES, Launch, Process
from stitch.workers.rpc import Worker, WorkerFailure

CPU = torch.device("cpu")
PATIENT = 120


def start(forked=True, **settings):
    launch = Launch("tests.workers.service", may_fork=forked, **settings)
    if forked:
        Process(launch).stop()  # The first of a kind is never forked.
    return Worker(Process(launch), CPU)


@pytest.fixture(scope="module", autouse=True)
def keys():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "made-up")
        patch.setenv("STITCH_LLM_TOKEN", "made-up")
        yield


@pytest.fixture(scope="module", params=[False, True], ids=["spawned", "forked"])
def worker(request):
    started = start(forked=request.param)
    assert started.call("surroundings", PATIENT)["is_forked"] == request.param
    yield started
    started.close()


def needs(worker, protection):
    if protection not in worker.process.start.protections:
        pytest.skip(f"this kernel cannot confine {protection}")


def test_tensors_cross_whole_whatever_their_layout_and_size(worker):
    tensors = [
        torch.arange(WINDOW_BYTES // 4 + 5, dtype=torch.int32),
        torch.randn(3, 5).bfloat16().t(),
        torch.tensor([[True], [False]]).expand(2, 3),
        torch.tensor(2.5, dtype=torch.float64),
        *(torch.tensor([1.5, -3]).to(dtype) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)),
        torch.empty(0, 4),
    ]
    back = worker.call("echo", PATIENT, value={"nested": tensors})["nested"]
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(tensors, back, strict=True))


def test_the_worker_gets_no_keys_and_its_own_home(worker):
    seen = worker.call("surroundings", PATIENT)
    assert "made-up" not in seen["environment"].values()
    assert seen["environment"]["HOME"] == worker.process.start.scratch
    assert seen["temporary"] == worker.process.start.scratch
    assert Path(seen["folder"]).samefile(worker.process.start.scratch)


def test_it_holds_only_its_own_socket_and_output(worker):
    held = worker.call("descriptors", PATIENT)
    assert [len({x for x in held if x.startswith(kind)}) for kind in ("socket:", "pipe:")] == [1, 1]


def test_forked_workers_share_no_state_and_one_that_is_not_needed_is_dropped():
    first, second, unused = start(), start(), start()
    unused.close()
    first.call("remember", PATIENT, value="left over")
    assert [x.call("remember", PATIENT, value="new") for x in (first, second)] == ["left over", None]
    first.close()
    assert second.call("echo", PATIENT, value=1) == 1
    second.close()


def test_it_writes_only_in_its_own_folder(worker, tmp_path):
    needs(worker, "files")
    assert worker.call("write", PATIENT, path="inside.txt")
    assert not worker.call("write", PATIENT, path=str(tmp_path / "outside.txt"))
    assert not (tmp_path / "outside.txt").exists()


def test_it_cannot_read_the_judges_environment(worker):
    needs(worker, "files")
    assert not worker.call("read_environment_of", PATIENT, pid=os.getpid())


def test_it_cannot_reach_a_server_that_the_judge_can(worker):
    needs(worker, "network")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        socket.create_connection(("127.0.0.1", port), 2).close()
        assert not worker.call("connect", PATIENT, port=port)


@pytest.mark.parametrize(
    ("method", "arguments", "seconds", "kind", "words"),
    [
        ("hang", {}, 0.5, "hang", "no answer"),
        ("flood", {}, PATIENT, "flood", "printed more"),
        ("hoard", {"megabytes": 500}, PATIENT, "memory", "0.5 GB"),
        ("exit", {}, PATIENT, "crash", "status 0"),
        ("raise_exit", {}, PATIENT, "crash", "status 7"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing_behind(method, arguments, seconds, kind, words):
    worker = start(memory_bytes=5 * 10**8)
    processes = [worker.call("start_daemon", PATIENT), worker.call("surroundings", PATIENT)["pid"]]
    with pytest.raises(WorkerFailure, match=words) as caught:
        worker.call(method, seconds, **arguments)
    assert caught.value.kind == kind
    assert len(caught.value.output) < 100_000
    assert not any(Path(f"/proc/{pid}").exists() for pid in processes)
    assert not Path(worker.process.start.scratch).exists()


def test_a_killed_caller_takes_its_worker_along():
    script = (
        "import time; from stitch.workers.process import *;"
        "worker = Process(Launch('x', wrapper=('sh', '-c', 'sleep 600')));"
        "print(worker.start.scratch, flush=True); time.sleep(600)"
    )
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, cwd=root
    ) as caller:
        scratch = Path(caller.stdout.readline().strip())
        assert scratch.is_dir()
        caller.send_signal(signal.SIGKILL)
    # The supervisor removes the folder once it has ended every process.
    deadline = time.monotonic() + PATIENT
    while scratch.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not scratch.exists()


@pytest.mark.parametrize(
    "text",
    [
        pickle.dumps({"result": 1}),
        json.dumps({"$tensor": "torch.float32", "shape": [1 << 30]}).encode(),
        json.dumps({"$tensor": "torch.float32", "shape": [-1]}).encode(),
        json.dumps({"$tensor": "builtins.object", "shape": []}).encode(),
        b"[" * 50_000,
    ],
    ids=["pickle", "too large", "negative", "no dtype", "too deep"],
)
def test_a_forged_message_is_refused(text):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(len(text).to_bytes(4, "little") + text)
        with pytest.raises(ProtocolError):
            Channel(ours, mmap.mmap(-1, 4096), CPU).receive(max_bytes=1000)


def test_a_file_beside_the_program_hides_no_module_from_a_later_worker(tmp_path):
    (tmp_path / "ast.py").write_text("raise SystemExit")
    run_source(tmp_path / "program.py", b"", {})
    worker = Worker(Process(Launch("stitch.workers.jobs", trusted=True)), CPU)
    assert worker.call("run", PATIENT, function="builtins:abs", payload=-3) == 3
    worker.close()
