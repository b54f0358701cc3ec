"""`stitch task`, `submit`, `build --kernels`, `mcp` and `skill`, with real compilers and the shim."""

import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
import torch
import yaml
from typer.testing import CliRunner

import stitch as package
from stitch.agents.written.folder import read_folder
from stitch.artifact.folder import sha256_of
from stitch.cli import app
from stitch.planning.kernel_file import declaration
from stitch.planning.stored import read_plan
from stitch.verify import alone
from tests.agents.written import layers_program

HERE = Path(__file__).parent
PROGRAM, LAYER = HERE / "layers_program.py", HERE / "layer.cu"
EXAMPLES = Path(package.__file__).parent / "agents/llm/examples"
FOREIGN_PROGRAM = HERE.parents[1] / "driver/foreign_program.py"


def hashes(folder):
    return {path: sha256_of(path) for path in folder.rglob("*") if path.is_file()}


def problem(report):
    return next(check for check in report["checks"] if check["status"] in ("fail", "inconclusive"))


@pytest.fixture
def submit(stitch, built_layers, tmp_path):
    def run(*flags, old="", new="", steps=("layers", "div"), build=built_layers):
        assert old in LAYER.read_text()
        (tmp_path / "try.cu").write_text(LAYER.read_text().replace(old, new))
        files = ["--candidate", tmp_path / "try.cu", "--kernels", tmp_path / "kernels"]
        return stitch("submit", build, *steps, *files, "--device", "cpu", *flags)

    return run


def test_a_merge_is_kept_and_serves_every_layer_of_a_deeper_model(stitch, submit, built_layers, tmp_path):
    before = hashes(built_layers)
    status, answer = submit("--author", "a model")
    assert (status, answer["level"], answer["copies"], answer["speedup"]) == (0, "host", 2, None), answer
    assert Path(answer["kept"]).read_text().startswith(LAYER.read_text()) and hashes(built_layers) == before

    flags = ["--kernels", tmp_path / "kernels", "--device", "cpu", "--set", "depth=3"]
    status, report = stitch("build", PROGRAM, "-o", tmp_path / "deeper", *flags)
    assert status == 0, report
    assert [step["author"] for step in report["steps"]] == ["layers_to_div.cu by a model"] * 3
    assert len({step["source"] for step in report["steps"]}) == 1


@pytest.mark.slow
def test_a_build_with_kernels_verifies_takes_new_weights_and_takes_further_kernels(stitch, submit, tmp_path):
    assert submit("--program", PROGRAM)[0] == 0
    model, x = layers_program.Model(32, 2).eval(), torch.randn(7, 32)
    fast = package.compile(
        model, (x,), dynamic_shapes=layers_program.get_dynamic_shapes(), kernels=tmp_path / "kernels"
    )
    assert len(fast.report["steps"]) == 2
    other = layers_program.Model(32, 2).eval()
    fast.load_state_dict(other.state_dict())
    torch.testing.assert_close(fast(x), other(x))
    fast.save(tmp_path / "merged")
    assert stitch("verify", tmp_path / "merged", "--device", "cpu")[0] == 0

    prompt = stitch("task", tmp_path / "merged", "layers_to_div", "--kernels", tmp_path / "kernels")[1][
        "prompt"
    ]
    assert "STITCH_STEP(pack, Pack)" in prompt and "kept as layers_to_div.cu" in prompt
    status, answer = submit(old="a warp", new="one warp", steps=["layers_to_div"], build=tmp_path / "merged")
    assert (status, Path(answer["kept"]).name) == (0, "layers_to_div_v2.cu")


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True], ids=["whole", "alone"])
@pytest.mark.parametrize(
    ("old", "new", "guards", "words"),
    [
        ("float sum = 0;", "float sum = 0", {"compile"}, "layers_to_div.cu(14)"),
        ("1 + squares", "2 + squares", {"numbers", "steps"}, "float64 gives"),
        (
            "packed[threadIdx.x * 32 + blockIdx.x]",
            "packed[blockIdx.x * 32 + threadIdx.x]",
            {"numbers", "steps"},
            "",
        ),
        ("packed: 32 * 32 * 4", "packed: 32 * 31 * 4", {"bounds", "numbers", "runs"}, ""),
        ("sizes[0] * 32 * 4", "sizes[0] * 16 * 4", {"bounds", "numbers", "runs", "sanitizer"}, ""),
    ],
    ids=["compile", "wrong", "packed wrongly", "packed past the end", "past the workspace"],
)
def test_a_wrong_file_is_refused_with_its_place(
    submit, tmp_path, monkeypatch, is_large, old, new, guards, words
):
    monkeypatch.setattr(alone, "is_too_large", lambda graph: is_large)
    status, answer = submit("--keep", old=old, new=new)
    assert (status, answer["kept"]) == (1, None) and not (tmp_path / "kernels").exists()
    assert problem(answer)["id"] in guards and words in problem(answer)["reason"], problem(answer)


class Bounded(layers_program.Model):
    def forward(self, x):
        h = torch.nn.functional.linear(x, self.layers[0].weight.tanh())
        return h / (1 + h.square().sum(-1, keepdim=True)).sqrt()


@pytest.mark.slow
def test_a_file_may_pack_a_weight_that_the_generator_has_packed(submit, tmp_path):
    x, options = torch.randn(7, 32), {"dynamic_shapes": layers_program.get_dynamic_shapes()}
    plain = package.compile(Bounded(32, 1).eval(), (x,), **options)
    plain.save(tmp_path / "plain")
    assert read_plan(tmp_path / "plain").packing
    assert submit(steps=[step["name"] for step in plain.report["steps"]], build=tmp_path / "plain")[0] == 0
    fast = package.compile(Bounded(32, 1).eval(), (x,), kernels=tmp_path / "kernels", **options)
    other = Bounded(32, 1).eval()
    fast.load_state_dict(other.state_dict())
    assert len(fast.report["steps"]) == 1
    torch.testing.assert_close(fast(x), other(x))


@pytest.mark.slow
def test_a_steps_own_file_keeps_its_workspace(stitch, tmp_path):
    # Layers this wide are too large for the small GEMM, which has no workspace.
    build, sizes = tmp_path / "build", ["--set", "width=1200", "--set", "rows=4"]
    status, report = stitch("build", PROGRAM, *sizes, "-o", build, "--device", "cpu")
    assert status == 0, report
    files = ["--candidate", build / "src/steps/layers.cu", "--kernels", tmp_path / "kernels"]
    status, answer = stitch("submit", build, "layers_2", *files, "--device", "cpu")
    plan = read_plan(build)
    nbytes = plan.storages[plan.by_name["layers"].workspace].nbytes
    assert status == 0 and nbytes != 0
    assert declaration("workspace", nbytes, plan.graph) in Path(answer["kept"]).read_text()


@pytest.mark.slow
def test_a_file_that_needs_a_gpu_is_kept_only_on_request(submit):
    edit = {"old": "float sum = 0;", "new": 'float sum; asm("mov.f32 %0, 0f00000000;" : "=f"(sum));'}
    status, answer = submit(**edit)
    assert (status, problem(answer)["id"], answer["kept"]) == (3, "gpu", None)
    assert submit("--keep", **edit)[1]["kept"]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"steps": ["layers", "div_2"]}, 2, "must run between them: div, layers_2"),
        ({"steps": ["layers..dvi"]}, 2, "has no step dvi"),
        ({"old": "sizes[0] * 32 * 4", "new": "sizeof(float)"}, 1, "is not a number of bytes"),
        ({"old": "sizes[0] * 32 * 4", "new": "64 - sizes[0]"}, 1, "is not a number of bytes"),
        ({"old": "stitch workspace", "new": "stitch workspaec"}, 1, "workspace"),
        ({"old": "STITCH_STEP(pack, Pack)", "new": ""}, 1, "goes together with"),
        ({"old": "// stitch workspace: sizes[0] * 32 * 4", "new": ""}, 1, "uses a workspace, and has none"),
        ({"steps": ["div"]}, 1, "no weights to pack"),
    ],
)
def test_a_mistake_is_named_before_anything_is_compiled(submit, change, status, words):
    found, answer = submit(**change)
    assert found == status and words in (
        answer["error"]["cause"] if status == 2 else problem(answer)["reason"]
    )


def test_kernels_inside_the_build_or_in_no_folder_are_refused(stitch, built_layers, tmp_path):
    for folder, words in (
        (built_layers / "kernels", "is inside the build"),
        (tmp_path / "typo", "no folder"),
    ):
        status, report = stitch("build", PROGRAM, "-o", built_layers, "--kernels", folder, "--device", "cpu")
        assert status == 2 and words in report["error"]["cause"]


def test_the_task_for_a_group_has_its_contract_and_the_list_offers_it(stitch, built_layers):
    prompt = stitch("task", built_layers, "layers..div")[1]["prompt"]
    assert prompt == stitch("task", built_layers, "div", "layers")[1]["prompt"].replace(
        "div layers", "layers..div"
    )
    assert "2 steps of the model share this file" in prompt and "checked from 1 to 96" in prompt
    assert (
        "2  div: float32[rows, 32], strides [32, 1]; written" in prompt
        and "layers_0: float32[rows, 32]," not in prompt
    )
    assert "the packed bytes are buffer 2" in prompt and "## A worked example" in prompt
    assert (
        "Vec<Wide<T>, N> load(const T* address, bool kept = true) { ... }" in prompt
        and "kPiece" not in prompt
    )
    merges = stitch("task", built_layers)[1]["merges"]
    assert {"steps": ["layers", "div"], "copies": 2} in [
        {x: row[x] for x in ("steps", "copies")} for row in merges
    ]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["rows", "matmul", "attention", "window"])
def test_each_worked_example_is_right_and_is_shown_for_its_family(
    stitch, tmp_path, monkeypatch, family, device
):
    monkeypatch.setattr(alone, "is_too_large", lambda graph: True)
    flags = ["--device", device, "--no-timing", "--set", f"family={family}"]
    status, report = stitch("build", HERE / "examples_program.py", "-o", tmp_path / "build", *flags)
    assert status == 0, report
    steps, example = [step["name"] for step in report["steps"]], EXAMPLES / f"{family}.cu"
    assert example.read_text() in stitch("task", tmp_path / "build", *steps)[1]["prompt"]
    files = ["--candidate", example, "--kernels", tmp_path / "kernels", "--no-profile"]
    status, answer = stitch("submit", tmp_path / "build", *steps, *files, "--device", device)
    assert status == 0, answer["error"] or problem(answer)
    assert {check["id"]: check["status"] for check in answer["checks"]}["sanitizer"] == "pass"


@pytest.mark.slow
def test_ops_that_stitch_lacks_last_in_the_folder(stitch, tmp_path):
    from tests.agents.llm.test_builds import elementwise

    build, kernels = tmp_path / "build", ["--kernels", tmp_path / "kernels", "--device", "cpu"]
    assert stitch("build", FOREIGN_PROGRAM, "-o", build, "--device", "cpu", "--allow-fallback")[0] == 0
    written = {"bessel_j0": "j0f(x[row * 32 + threadIdx.x])", "nextafter": "nextafterf(x[at], y[at])"}
    for (step, expression), status in zip(written.items(), (2, 0), strict=True):
        (tmp_path / "try.cu").write_text(elementwise(step, expression).removeprefix("```cuda").strip("`"))
        assert stitch("submit", build, step, "--candidate", tmp_path / "try.cu", *kernels)[0] == 0
        assert stitch("build", FOREIGN_PROGRAM, "-o", tmp_path / "whole", *kernels)[0] == status


@pytest.mark.slow
def test_a_real_mcp_client_drives_a_whole_round(tmp_path):
    mcp = pytest.importorskip("mcp", reason="needs the `mcp` extra")
    command = ["-m", "stitch", "mcp"]
    environment = os.environ | {"PYTHONPATH": str(HERE.parents[2])}
    server = mcp.StdioServerParameters(command=sys.executable, args=command, env=environment, cwd=tmp_path)
    group = {"directory": "build", "steps": ["layers", "div"], "kernels": "kernels"}

    async def round_():
        async with mcp.Client(server) as client:

            async def call(tool, is_error=False, **arguments):
                result = await client.call_tool(tool, arguments)
                assert result.is_error == is_error, result.content
                return result.content[0].text

            assert {x.name for x in (await client.list_tools()).tools} == {"build", "rank", "task", "submit"}
            program = {"program": str(PROGRAM), "directory": "build", "device": "cpu"}
            assert "Verified" in await call("build", **program)
            assert "- layers div (×2)" in await call("rank", directory="build")
            assert "STITCH_STEP(layers_to_div, YourClass)" in await call("task", **group)
            assert "Its steps are" in await call("task", True, directory="build", steps=["nothing"])
            wrong = LAYER.read_text().replace("1 + squares", "2 + squares")
            refused = await call("submit", **group, source=wrong, device="cpu")
            assert "times its bound" in refused and "Not kept" in refused and "float64 gives" not in refused
            assert "Kept as kernels/" in await call("submit", **group, candidate=str(LAYER), device="cpu")
            assert "layers_to_div is layers_to_div.cu" in await call("build", **program, kernels="kernels")

    anyio.run(round_)


@pytest.mark.slow
def test_a_recorded_trial_replays_through_llm_and_reaches_the_same_kernels(
    stitch, submit, built_layers, tmp_path
):
    log = ["--log", tmp_path / "trial.jsonl", "--author", "a-model"]
    assert submit(*log, old="1 + squares", new="2 + squares", steps=["layers_2", "div_2"])[0] == 1
    assert "transposed weight: " in stitch("task", built_layers, "layers", "div", *log[:2])[1]["prompt"]
    assert submit(*log)[0] == 0
    arguments = [
        HERE.parents[2] / "benchmarks/replay.py",
        log[1],
        PROGRAM,
        tmp_path / "again",
        "--device",
        "cpu",
    ]
    replay = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=HERE.parents[2])
    assert replay.returncode == 0 and "kept 1 of the trial's 1 winners" in replay.stdout, replay.stderr
    (first,), (again,) = (read_folder(tmp_path / name)[0] for name in ("kernels", "again"))
    assert (again.name, again.pattern, again.file.text) == (first.name, first.pattern, first.file.text)


def test_a_file_that_is_no_log_is_not_appended_to(submit, tmp_path):
    (tmp_path / "notes.txt").write_text("my notes")
    assert (
        submit("--log", tmp_path / "notes.txt")[0] == 2 and (tmp_path / "notes.txt").read_text() == "my notes"
    )


def test_the_skill_installs_and_never_overwrites_edits(tmp_path):
    for _ in range(2):
        assert CliRunner().invoke(app, ["skill", str(tmp_path)]).exit_code == 0
    (path,) = tmp_path.glob("*/SKILL.md")
    front = yaml.safe_load(path.read_text().split("---\n")[1])
    assert front["name"] == path.parent.name and front["description"]
    path.write_text("mine")
    assert CliRunner().invoke(app, ["skill", str(tmp_path)]).exit_code == 2 and path.read_text() == "mine"
