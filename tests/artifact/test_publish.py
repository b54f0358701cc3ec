import errno
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from stitch.artifact import folder, publish
from stitch.errors import HarnessError, UsageError
from tests.runtime.handmade import tally_manifest

MANIFEST = tally_manifest()


@pytest.fixture(params=["exchange", "two renames"], autouse=True)
def file_system(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(publish, "_exchange", lambda first, second: False)


def publish_text(target, text):
    with publish.staging(target, MANIFEST) as staged:
        (staged / "src").mkdir()
        (staged / "src/model.cpp").write_text(text)
        (staged / f"{text}.txt").write_text(text)


def version_in(target):
    build = folder.open_build(target)
    (text,) = {build.checked(name).read_text() for name in build.manifest.files}
    return text


def test_a_new_build_replaces_the_old_one_and_keeps_what_the_user_added(tmp_path):
    target = tmp_path / "a [b]/build"
    publish_text(target, "old")
    (target / "notes").mkdir()
    (target / "notes/mine.md").write_text("mine")
    for text in ("newer", "new"):
        publish_text(target, text)
    assert version_in(target) == "new"
    assert sorted(os.listdir(target)) == ["manifest.json", "new.txt", "notes", "src"]
    assert (target / "notes/mine.md").read_text() == "mine"
    assert os.listdir(target.parent) == ["build"]


def test_edits_that_cannot_stay_in_place_are_set_aside_and_named(tmp_path):
    target = tmp_path / "build"
    publish_text(target, "old")
    mine = ["new.txt", "old.txt", "src/model.cpp", "src/steps/mine.cu"]
    (target / "src/steps").mkdir()
    (target / "empty").mkdir()
    (target / "src/link").symlink_to("absent")
    for name in mine:
        (target / name).write_text(f"my {name}")
    with pytest.warns(UserWarning, match=r"edits-1: new.txt, old.txt, src/link, src/model.cpp"):
        publish_text(target, "new")
    (target / "src/model.cpp").write_text("my second")
    with pytest.warns(UserWarning, match=r"edits-2: src/model.cpp\."):
        publish_text(target, "new")
    assert version_in(target) == "new" and os.listdir(target / "src") == ["model.cpp"]
    assert all((target / "edits-1" / name).read_text() == f"my {name}" for name in mine)
    assert (target / "edits-2/src/model.cpp").read_text() == "my second"
    assert (target / "edits-1/src/link").is_symlink() and (target / "empty").is_dir()


def test_an_empty_folder_is_taken_and_a_link_is_followed(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    publish_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and version_in(tmp_path / "real") == "new"


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_foreign_folder_or_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"format_version": 1}')
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(UsageError, match="stitch did not write it"):
            publish_text(target, "new")
    assert os.listdir(tmp_path) == [name]


def test_a_folder_that_appears_during_the_build_is_not_replaced(tmp_path):
    with (
        pytest.raises(UsageError, match="stitch did not write it"),
        publish.staging(tmp_path / "out", MANIFEST),
    ):
        (tmp_path / "out/work").mkdir(parents=True)
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), HarnessError)],
)
def test_a_failure_leaves_the_previous_build(tmp_path, raised, seen):
    publish_text(tmp_path / "build", "old")
    with pytest.raises(seen), publish.staging(tmp_path / "build", MANIFEST) as staged:
        (staged / "half").write_text("new")
        raise raised
    assert version_in(tmp_path / "build") == "old" and os.listdir(tmp_path) == ["build"]


def publish_and_die_at(target, moment):
    """In a child, which is killed just before its `moment`-th change to a folder. Gives whether it was."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == signal.SIGKILL

    def count_down(event, arguments):
        nonlocal moment
        if event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir") and (moment := moment - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(count_down)
        publish_text(target, "new")
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_any_moment_leaves_a_whole_build_and_the_next_one_tidies_up(tmp_path):
    target, seen = tmp_path / "build", []
    publish_text(target, "old")
    while publish_and_die_at(target, len(seen) + 1):
        seen.append(version_in(target))
        publish_text(target, "old")
        assert os.listdir(tmp_path) == ["build"]
    assert set(seen) == {"old", "new"} and version_in(target) == "new"


def test_builds_that_race_for_a_folder_leave_one_of_them_whole(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: publish_text(tmp_path / "build", f"v{number}"), range(12)))
    text = version_in(tmp_path / "build")
    assert sorted(os.listdir(tmp_path / "build")) == ["manifest.json", "src", f"{text}.txt"]
    assert os.listdir(tmp_path) == ["build"]
