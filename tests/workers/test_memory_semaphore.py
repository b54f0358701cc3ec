import threading
from contextlib import closing

import pytest

from stitch.workers.memory_semaphore import SEATS, MemorySemaphore, seats_for

GB = 10**9


@pytest.mark.parametrize(
    ("gigabytes", "count"), [(0, 0), (7, 0), (13, 1), (26, 2), (52, SEATS), (900, SEATS)]
)
def test_small_builds_need_no_seat_and_none_needs_more_than_all(gigabytes, count):
    assert seats_for(gigabytes * GB, 80 * GB) == count


def test_a_refused_request_keeps_no_seat(tmp_path):
    first, refused, last, small = (MemorySemaphore(tmp_path / "gpu.lock", count) for count in (2, 3, 2, 0))
    with closing(first), closing(last):
        assert first.take(wait=False) and not refused.take(wait=False)
        assert last.take(wait=False) and small.take(wait=False)


def test_whoever_waits_gets_the_seats_once_they_are_free(tmp_path):
    holder, waiter = MemorySemaphore(tmp_path / "gpu.lock", 1), MemorySemaphore(tmp_path / "gpu.lock", SEATS)
    holder.take(wait=True)
    waiting = threading.Thread(target=waiter.take, args=(True,), daemon=True)
    waiting.start()
    waiting.join(0.2)
    assert waiting.is_alive()
    holder.close()
    waiting.join(30)
    with closing(waiter):
        assert not waiting.is_alive() and not holder.take(wait=False)
