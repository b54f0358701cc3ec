"""The folder of kernels in a build's loop. Verdicts and times are made up."""

from dataclasses import replace

import pytest
import torch

from stitch.agents.written import contest
from stitch.agents.written.folder import keep, read_folder
from stitch.agents.written.matching import Matcher
from stitch.frontend.capture import capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.planning.kernel_file import KernelFile
from stitch.planning.planner import make_plan
from stitch.schedule.plan import PassOptions
from stitch.target.spec import Target
from tests.agents.fakes import ReadingJudge, fake_verify_sources
from tests.agents.written import layers_program


def kernel(plan, names, title):
    matcher = Matcher(plan)
    file = KernelFile.of(f"// Strategy: {title}\nSTITCH_STEP(x, X)\n")
    return file.for_pattern(matcher.pattern(matcher.steps.group(names)), "some steps", "")


@pytest.fixture
def with_kernels(search, tmp_path, monkeypatch):
    monkeypatch.setattr(contest, "gate_verifier", lambda *_: fake_verify_sources)

    def run(judge=None, timed=True, **files):
        for stem, file in files.items():
            keep(tmp_path / "kernels", stem, file)
        before = {path: path.read_bytes() for path in (tmp_path / "kernels").iterdir()}
        state = search(
            judge or ReadingJudge(), 0, timed, wrap=lambda roles: replace(roles, kernels=tmp_path / "kernels")
        )
        assert before == {path: path.read_bytes() for path in (tmp_path / "kernels").iterdir()}
        return state, {code.author for code in state.best.code.values()} - {"built-in"}, " ".join(state.notes)

    return run


@pytest.fixture
def names(plan):
    return [step.name for step in plan.steps]


def test_the_fastest_right_file_wins_and_every_other_is_reported(with_kernels, plan, names):
    state, used, notes = with_kernels(
        wrong=kernel(plan, names[1:], "bug us=1"),
        good=kernel(plan, names[1:], "us=150"),
        best=kernel(plan, names[1:], "us=120"),
        slow=kernel(plan, names[:1], "us=101"),
        unfit=kernel(layers_plan(), ["div"], "us=1"),
    )
    assert used == {"best.cu"} and sum(state.times.values()) == 220
    assert (
        "wrong.cu is not used. It did not verify" in notes and "good.cu is not used. Another kernel" in notes
    )
    assert "slow.cu is not used. It is not faster" in notes and "unfit.cu is not used. No steps have" in notes


def test_only_the_fastest_of_several_versions_gets_every_guard(with_kernels, plan, names, monkeypatch):
    verified = []

    def verify_sources(src, plan):
        verified.append(src)
        return fake_verify_sources(src, plan)

    monkeypatch.setattr(contest, "gate_verifier", lambda *_: verify_sources)
    files = {f"v{us}": kernel(plan, names[1:], f"us={us}") for us in (150, 110, 130)}
    assert with_kernels(**files)[1] == {"v110.cu"} and len(verified) == 1


def test_a_merge_that_overlaps_another_must_beat_it(with_kernels, plan, names):
    _, used, notes = with_kernels(
        all=kernel(plan, names, "us=250"),
        early=kernel(plan, names[:2], "us=110"),
        last=kernel(plan, names[2:], "us=50"),
    )
    assert used == {"early.cu", "last.cu"} and "all.cu is not used" in notes


def test_without_timing_the_last_right_version_is_used(with_kernels, plan, names, tmp_path):
    for title in ("first", "second", "bug"):
        keep(tmp_path / "kernels", "step", kernel(plan, names[1:], title))
    assert with_kernels(timed=False)[1] == {"step_v2.cu"}


@pytest.mark.parametrize(("us", "is_used"), [(10.0, True), (500.0, False)])
def test_a_file_for_a_plan_with_other_options_races_in_that_plan(with_kernels, captured, us, is_used):
    other = make_plan(captured.graph, Target(), PassOptions(fuse_epilogues=False))
    file = kernel(other, [other.steps[1].name], "us=5")
    state, used, notes = with_kernels(ReadingJudge(replan_us=us), unfused=file)
    assert (bool(used), state.best.choices.fuse_epilogues, "is slower" in notes) == (
        is_used,
        not is_used,
        not is_used,
    )


def layers_plan(width=32, symbol="rows", most=96, dtype=torch.float32, inside=lambda model: model):
    model = inside(layers_program.Model(width, 3)).to(dtype).eval()
    shapes = ({0: torch.export.Dim(symbol, min=1, max=most)},)
    program = Program.from_module(model, (torch.randn(24, width, dtype=dtype),), {}, shapes, ProgramOptions())
    return make_plan(capture(program).graph, Target())


def test_a_file_goes_by_maths_and_sizes_and_by_no_name():
    pattern = kernel(layers_plan(), ["layers", "div"], "").pattern
    # Users' files hold these digests, so a change here must bring a way to read the old ones.
    assert (pattern.maths, pattern.links) == ("bf41ebbab71b35367c8d3a39", ("04459f48c", "465370038"))
    assert len(Matcher(layers_plan(symbol="tokens", inside=torch.nn.Sequential)).find(pattern)) == 3
    for change in ({"width": 48}, {"most": 97}, {"dtype": torch.float64}):
        assert Matcher(layers_plan(**change)).find(pattern) == []


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "  \n").replace("// stitch", "  //\tstitch").rstrip().encode(),
    ],
    ids=["on Windows", "with other blanks"],
)
def test_a_file_that_an_editor_saved_keeps_its_stamp(plan, names, tmp_path, saved):
    options = PassOptions(groups=tuple((f"a_long_name_{i}", "b") for i in range(9)))
    file = kernel(plan, names, "title")
    file = replace(file, pattern=replace(file.pattern, options=options), speedup=1.5)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.cu").write_bytes(saved(file.stamped()))
    (tmp_path / "b.cu").write_bytes(file.stamped().encode("utf-16"))
    (tmp_path / "c.cu").write_text(file.text)
    ((kept,), notes) = read_folder(tmp_path)
    assert (kept.name, kept.pattern, kept.file.speedup, kept.file.title) == (
        "sub/a.cu",
        file.pattern,
        1.5,
        "title",
    )
    assert "not UTF-8" in notes[0] and "no stamp" in notes[1]
