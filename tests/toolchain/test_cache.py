import os
import time

import pytest

from stitch.errors import HarnessError, UsageError
from stitch.toolchain import cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE", str(tmp_path))
    return tmp_path


def add(name, hours_ago):
    path = cache.section("things") / name
    path.write_bytes(bytes(1000))
    os.utime(path, (time.time() - hours_ago * 3600,) * 2)
    return path


def names():
    return [entry.path.name for entry in cache.entries() if entry.section == "things"]


def test_the_least_recently_used_go_first_and_none_that_may_be_in_use():
    oldest, *_ = [add(name, hours) for name, hours in (("a", 9), ("b", 8), ("c", 7), ("d", 0.1))]
    assert cache.use(oldest) and not cache.use(oldest.with_name("absent"))
    assert cache.trim(limit=3500) == 1000 and names() == ["c", "d", "a"]
    assert cache.trim(limit=0) == 1000 and names() == ["d", "a"]


def test_the_limit_comes_from_the_environment(monkeypatch):
    add("a", 9), add("b", 8)
    monkeypatch.setenv("STITCH_CACHE_GB", "1.5e-6")
    cache.trim_when_due()
    assert names() == ["b"]
    monkeypatch.setenv("STITCH_CACHE_GB", "lots")
    with pytest.raises(UsageError, match="STITCH_CACHE_GB"):
        cache.trim()


def test_clearing_removes_entries_and_nothing_that_stitch_did_not_write(root):
    add("a", 0)
    (cache.section("things") / "folder/inner").mkdir(parents=True)
    (root / "photos").mkdir()
    (root / "photos/cat.jpg").write_text("mine")
    assert cache.clear() >= 1000
    assert os.listdir(root / "things") == ["CACHEDIR.TAG"] and (root / "photos/cat.jpg").exists()


def test_a_cache_that_cannot_be_written_names_the_setting(root, monkeypatch):
    (root / "file").touch()
    monkeypatch.setenv("STITCH_CACHE", str(root / "file"))
    with pytest.raises(HarnessError, match="STITCH_CACHE"):
        cache.section("things")


def test_a_second_maker_waits_for_the_first_but_not_for_ever(root, monkeypatch):
    entry, asked = root / "objects/runtime.o", []
    monkeypatch.setattr(cache, "MAKING_SECONDS", 0.3)
    with cache.making(entry, lambda: False):
        began = time.monotonic()
        with cache.making(entry, lambda: False):
            assert time.monotonic() - began >= 0.3
    with cache.making(entry, lambda: asked.append(True)):
        assert len(asked) == 1
