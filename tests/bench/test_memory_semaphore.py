import threading
from contextlib import closing
from pathlib import Path

import pytest

from stitch.bench.child import BuildOrder, build_one
from stitch.bench.memory_semaphore import PERMITS, MemorySemaphore, permits_for
from stitch.driver.options import BuildOptions
from stitch.progress import WAITING
from stitch.tuning import compile_session

GB = 10**9


@pytest.mark.parametrize(
    ("gigabytes", "count"), [(0, 0), (7, 0), (13, 1), (26, 2), (52, PERMITS), (900, PERMITS)]
)
def test_small_builds_need_no_seat_and_none_needs_more_than_all(gigabytes, count):
    assert permits_for(gigabytes * GB, 80 * GB) == count


def test_a_refused_request_keeps_no_seat(tmp_path):
    first, refused, last, small = (MemorySemaphore(tmp_path / "gpu.lock", count) for count in (2, 3, 2, 0))
    with closing(first), closing(last):
        assert first.take(wait=False) and not refused.take(wait=False)
        assert last.take(wait=False) and small.take(wait=False)


def test_whoever_waits_gets_the_seats_once_they_are_free(tmp_path):
    holder, waiter = (
        MemorySemaphore(tmp_path / "gpu.lock", 1),
        MemorySemaphore(tmp_path / "gpu.lock", PERMITS),
    )
    holder.take(wait=True)
    waiting = threading.Thread(target=waiter.take, args=(True,), daemon=True)
    waiting.start()
    waiting.join(0.2)
    assert waiting.is_alive()
    holder.close()
    waiting.join(30)
    with closing(waiter):
        assert not waiting.is_alive() and not holder.take(wait=False)


def test_a_build_that_must_wait_for_memory_compiles_first(tmp_path, monkeypatch):
    other, own = MemorySemaphore(tmp_path / "gpu.lock", 1), MemorySemaphore(tmp_path / "gpu.lock", PERMITS)
    compile_libraries, compiled = compile_session.compile_libraries, []

    def compile_and_make_room(jobs):
        compiled.append(compile_libraries(jobs))
        threading.Timer(0.5, other.close).start()
        return compiled[-1]

    monkeypatch.setattr(MemorySemaphore, "for_build", lambda *_: own)
    monkeypatch.setattr(compile_session, "compile_libraries", compile_and_make_room)
    other.take(wait=True)
    order = BuildOrder(
        program=Path(__file__).parents[1] / "agents/small_program.py",
        program_options={"device": "cpu"},
        build_options=BuildOptions(cache=False, quick=True),
        tuning=None,
        target=None,
        timeout=600,
    )
    report = build_one(order)
    assert report.verdict == "pass" and report.seconds[WAITING] > 0.2 and len(compiled) == 1
    assert other.take(wait=False)
    other.close()
