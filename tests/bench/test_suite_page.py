import subprocess
import sys
from pathlib import Path

from stitch.baselines.pytorch import COMPILED
from stitch.bench.results import Entry, SuiteResults

SCRIPT = Path(__file__).parents[2] / "benchmarks/suite_page.py"


def made_up(name, speedup=None, conditions="a GPU", seconds=10):
    fields = {"name": name, "source": f"{name} {speedup}", "conditions": conditions, "stitch": ""}
    if speedup is None:
        return Entry(verdict="fail", reason="wrong", **fields)
    peers = {"eager": 100 * speedup, COMPILED: 300 * speedup}
    timing = {"us": 100, "peers": peers, "best_peer": "eager", "interval": (speedup, speedup)}
    return Entry(verdict="pass", speedup=speedup, seconds=seconds, **timing, **fields)


def write_page(folder, entries, *flags):
    SuiteResults(generator="stitch bench", entries=entries).write(folder / "results.json")
    command = [sys.executable, SCRIPT, folder / "results.json", folder / "page.md", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_page_has_each_program_once_and_means_of_like_with_like(tmp_path):
    entries = [
        made_up("1_elsewhere", 50, conditions="another GPU"),
        made_up("10_edited", 70),
        made_up("10_edited", 8, seconds=30),
        made_up("9_a|b", 0.5),
        made_up("11_wrong"),
    ]
    assert write_page(tmp_path, entries, "--without", "10_*").returncode == 0
    text = (tmp_path / "page.md").read_text(encoding="utf-8")
    names = [line.split(" | ")[0] for line in text.splitlines() if line.startswith("|")][2:]
    assert names == [r"| 9_a\|b", "| 10_edited", "| 11_wrong"]
    for line in ("2 timed: 2.000×", "CUDA graph: 6.000×", "took 20 s", "0.500× over 1", "11_wrong: fail"):
        assert line in text
    assert "10_edited" in (tmp_path / "page.svg").read_text(encoding="utf-8")


def test_a_mixed_page_names_the_conditions_of_each_row_and_keeps_to_one_gpu(tmp_path):
    entries = [
        made_up("1_elsewhere", 50, conditions="another GPU, budget 0 s"),
        made_up("2_untuned", 2, conditions="a GPU, budget 0 s, quick checks"),
        made_up("3_tuned", 8, conditions="a GPU, budget 20 s"),
    ]
    assert write_page(tmp_path, entries, "--mixed").returncode == 0
    text = (tmp_path / "page.md").read_text(encoding="utf-8")
    last_cells = [line.split(" | ")[-1] for line in text.splitlines() if line.startswith("|")][2:]
    assert last_cells == ["budget 0 s, quick checks |", "budget 20 s |"]
    assert "2 timed: 4.000×" in text and "on a GPU." in text


def test_results_without_times_give_no_page(tmp_path):
    result = write_page(tmp_path, [made_up("wrong")])
    assert result.returncode == 2 and "no timed program" in result.stderr
    assert not (tmp_path / "page.md").exists()
