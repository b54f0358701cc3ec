import json

import pytest
from typer.testing import CliRunner

from stitch.baselines.names import COMPILED
from stitch.bench.results import Entry, SuiteResults
from stitch.cli import app


def made_up(name, speedup=None, conditions="a GPU", seconds=10):
    fields = {"name": name, "source": f"{name} {speedup}", "conditions": conditions, "stitch": ""}
    if speedup is None:
        return Entry(verdict="fail", reason="wrong", **fields)
    peers = {"eager": 100 * speedup, COMPILED: 300 * speedup}
    timing = {"us": 100, "peers": peers, "best_peer": "eager", "interval": (speedup, speedup)}
    return Entry(verdict="pass", speedup=speedup, seconds=seconds, **timing, **fields)


def results(folder, entries, *flags):
    SuiteResults(generator="stitch bench", entries=entries).write(folder / "results.json")
    return CliRunner().invoke(app, ["results", str(folder / "results.json"), *map(str, flags)])


def cells(markdown, column):
    return [line[2:-2].split(" | ")[column] for line in markdown.splitlines() if line.startswith("|")][2:]


ENTRIES = [
    made_up("1_elsewhere", 50, conditions="another GPU"),
    made_up("10_edited", 70),
    made_up("10_edited", 16, seconds=30),
    made_up("9_a|b", 0.5),
    made_up("12_level", 1),
    made_up("11_wrong"),
]


def test_the_table_has_each_program_once_and_averages_like_with_like(tmp_path):
    done = results(tmp_path, ENTRIES, "--markdown", "--without", "10_*")
    assert done.exit_code == 0
    assert cells(done.stdout, 0) == [r"9_a\|b", "10_edited", "11_wrong", "12_level"]
    for line in (
        "3 timed: geometric mean 2.000×, median 1.000×",
        "CUDA graph: geometric mean 6.000×, median 3.000×",
        "Slower: 1 of 4 (25%)",
        r"Slower than the best peer: 9_a\|b (0.50×).",
        "of 2 timed: geometric mean 0.707×, median 0.750×",
        "other conditions: 1.",
        "11_wrong: fail",
    ):
        assert line in done.stdout


def test_the_terminal_and_the_json_give_the_median_and_the_slower_programs(tmp_path):
    shown = results(tmp_path, ENTRIES).stdout
    assert "median 1.000×" in shown and "Slower: 1 of 4" in shown and "16.000×" in shown
    summary = json.loads(results(tmp_path, ENTRIES, "--json").stdout)["summary"]
    assert (summary["median_speedup"], summary["faster"], summary["slower"]) == (1, 1, 1)


def test_a_mixed_table_names_the_conditions_of_each_row_and_keeps_to_one_gpu(tmp_path):
    entries = [
        made_up("1_elsewhere", 50, conditions="another GPU, budget 0 s"),
        made_up("2_untuned", 2, conditions="a GPU, budget 0 s, quick checks"),
        made_up("3_tuned", 8, conditions="a GPU, budget 20 s"),
    ]
    text = results(tmp_path, entries, "--mixed", "--markdown").stdout
    assert cells(text, -1) == ["budget 0 s, quick checks", "budget 20 s"]
    assert "2 timed: geometric mean 4.000×" in text and "on a GPU." in text


def test_the_plot_has_the_timed_programs(tmp_path):
    pytest.importorskip("matplotlib")
    assert results(tmp_path, ENTRIES, "--plot", tmp_path / "plot.svg").exit_code == 0
    picture = (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert "10_edited" in picture and "11_wrong" not in picture


@pytest.mark.parametrize(
    ("entries", "flags", "cause"),
    [
        ([], [], "no results"),
        ([made_up("wrong")], ["--plot", "plot.svg"], "no timed program"),
        (ENTRIES, ["--plot", "results.json"], "Cannot plot"),
        (ENTRIES, ["--without", "13_*"], "No program matches"),
        (ENTRIES, ["--markdown"], "one format"),
    ],
)
def test_bad_usage(tmp_path, monkeypatch, entries, flags, cause):
    monkeypatch.chdir(tmp_path)
    done = results(tmp_path, entries, "--json", *flags)
    assert done.exit_code == 2 and cause in json.loads(done.stdout)["error"]["cause"]
    assert SuiteResults.read(tmp_path / "results.json").entries == entries
