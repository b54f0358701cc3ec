import os
import time

import pytest

from stitch.errors import HarnessError, UsageError
from stitch.toolchain import cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE", str(tmp_path))
    return tmp_path


def add(name, hours_ago=0):
    path = cache.section("things") / name
    with cache.scratch(path.parent) as scratch:
        (scratch / name).write_bytes(bytes(1000))
        cache.publish(scratch / name, path)
    (receipt,) = (entry.receipt for entry in cache.entries() if entry.path == path)
    os.utime(receipt, (time.time() - hours_ago * 3600,) * 2)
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


@pytest.mark.parametrize("remove", [cache.clear, lambda: cache.trim(limit=0)])
def test_only_what_stitch_wrote_and_nobody_changed_is_removed(root, monkeypatch, remove):
    monkeypatch.setattr(cache, "IN_USE_SECONDS", -60)
    mine = [root / name for name in ("photos/cat.jpg", "things/scans/a.obj", f"things/{'0' * 32}.o")]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    untouched, edited = add("a"), add("b")
    with cache.scratch(root / "things") as scratch:
        for name in ("plain", "annotated"):
            (scratch / name / "src").mkdir(parents=True)
            cache.publish(scratch / name, root / "things" / name)
    mine += [edited, root / "things/annotated/src/notes.txt"]
    for path in mine[-2:]:
        path.write_text("mine")
    assert remove() >= 1000
    assert not untouched.exists() and not (root / "things/plain").exists() and not cache.entries()
    assert {path.read_text() for path in mine} == {"mine"} and len(cache.foreign_paths()) == 4
    # The tag would keep the user's files out of their backups.
    assert not (root / "things/CACHEDIR.TAG").exists() and (cache.section("new") / "CACHEDIR.TAG").exists()


@pytest.mark.parametrize("content", [b"", bytes(999), bytes(999) + b"x"], ids=["empty", "cut", "flipped"])
def test_a_damaged_entry_is_not_used_until_it_is_made_again(content):
    entry = add("a")
    entry.write_bytes(content)
    assert not cache.use(entry)
    assert cache.use(add("a")) and entry.read_bytes() == bytes(1000)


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
