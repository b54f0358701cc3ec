import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import stitch
from stitch.artifact import folder
from stitch.artifact.manifest import Mode
from stitch.errors import HarnessError, UsageError
from stitch.runtime.module import check_gpu
from tests.runtime.handmade import Tally, example, tally_manifest

ROOT = Path(__file__).parents[2]


def assert_matches(fast, model):
    inputs = example(4)
    result = fast(*(tensor.to(fast.device, copy=True) for tensor in inputs))
    expected = model(*inputs)
    for name in ("y", "calls"):
        torch.testing.assert_close(result[name].cpu(), expected[name])


@pytest.fixture
def build(tally_for, tmp_path):
    return Path(shutil.copytree(tally_for("cpu"), tmp_path / "moved build"))


def test_new_weights_reach_forks_and_are_copied(fast):
    twin, model = fast.fork(), Tally(seed=2)
    for _ in range(3):
        fast(*example(4, fast.device))
    given = copy.deepcopy(model.state_dict())
    assert fast.load_state_dict(given) == ([], [])
    for tensor in given.values():
        tensor.zero_()
    assert_matches(fast, model)
    twin.reset()
    assert_matches(twin, Tally(seed=2))


def test_some_weights_can_change_and_a_tied_one_goes_by_either_name(fast):
    model = Tally()
    model.table.data += 1
    assert fast.load_state_dict({"same_table": model.table.double(), "extra": model.table}, strict=False) == (
        ["scale", "calls"],
        ["extra"],
    )
    assert_matches(fast, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": None, "scales": torch.ones(8)}, "(?s)Missing weights: scale.*Is scales meant to be scale"),
        ({"extra": torch.ones(1)}, "Unexpected weights: extra"),
        ({"scale": torch.ones(9)}, r"scale must be float32\[8\], and is float32\[9\]"),
        ({"scale": torch.ones(8).long()}, "and is int64"),
        ({"scale": torch.ones(8, device="meta")}, "scale is not a dense tensor"),
        ({"same_table": torch.ones(5)}, "same_table is tied to table"),
    ],
)
def test_weights_that_do_not_fit_are_named_and_change_nothing(fast, change, message):
    given = {name: tensor for name, tensor in (Tally(1).state_dict() | change).items() if tensor is not None}
    with pytest.raises(UsageError, match=message):
        fast.load_state_dict(given)
    assert_matches(fast, Tally())


def test_a_parent_module_saves_and_loads_through_it(fast):
    parent = torch.nn.ModuleDict({"inner": fast})
    weights = torch.nn.ModuleDict({"inner": Tally(seed=4)}).state_dict()
    parent.load_state_dict(weights)
    torch.testing.assert_close(dict(parent.state_dict()), dict(weights), check_device=False)
    assert_matches(fast, Tally(seed=4))


def test_a_write_to_the_state_dict_changes_neither_calls_nor_what_is_saved(fast, tmp_path):
    weights = fast.state_dict()
    for key in ("table", "scale", "calls"):
        weights[key].add_(1)
    fast.save(tmp_path / "saved")
    assert_matches(fast, Tally())
    assert_matches(stitch.load(tmp_path / "saved", device=fast.device), Tally())


def test_load_refuses_weights_that_the_build_lacks(build):
    with pytest.raises(UsageError, match=r"Unexpected weights: deeper\.bias"):
        stitch.load(build, Tally().state_dict() | {"deeper.bias": torch.ones(8)}, "cpu")


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o027, 0o640)])
def test_saved_files_have_the_mode_that_the_umask_gives(build, tmp_path, umask, mode):
    fast, before = stitch.load(build, device="cpu"), os.umask(umask)
    try:
        fast.save(tmp_path / "saved")
    finally:
        os.umask(before)
    files = [path for path in (tmp_path / "saved").rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {mode}


@pytest.mark.parametrize(("outer", "inner"), [(False, False), (True, True), (True, False), (False, True)])
def test_a_build_keeps_the_mode_of_its_model(build, tmp_path, outer, inner):
    model = torch.nn.Sequential(torch.nn.Dropout()).train(outer)
    model[0].train(inner)
    path = build / folder.MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | {"mode": Mode.of(model).model_dump()}))
    stitch.load(build, device="cpu").save(tmp_path / "saved")
    fast = stitch.load(tmp_path / "saved", device="cpu")
    for mode in (False, True):
        if mode == outer == inner:
            assert fast.train(mode) is fast
        else:
            with pytest.raises(UsageError, match="cannot change to"):
                fast.train(mode)
        assert fast.training == fast.fork().training == outer


def test_a_manifest_without_a_mode_shows_training_by_its_draws(build):
    path = build / folder.MANIFEST
    fields = json.loads(path.read_text())
    del fields["mode"]
    fields["draws"][0]["distribution"] = "uniform"
    for option, training in (("as-is", True), ("eval", False)):
        path.write_text(json.dumps(fields | {"options": {"mode": option}}))
        assert stitch.load(build, device="cpu").training == training


def test_load_takes_weights_from_a_dict_a_file_and_shards(build, tmp_path):
    weights = {key: value for key, value in Tally(seed=3).state_dict().items() if key != "table"}
    save_file(weights, tmp_path / "whole.safetensors")
    shards = tmp_path / "shards"
    shards.mkdir()
    for key, value in weights.items():
        save_file({key: value}, shards / f"{key}.safetensors")
    (build / folder.WEIGHTS).unlink()
    for source in (weights, str(tmp_path / "whole.safetensors"), shards):
        assert_matches(stitch.load(build, source, "cpu"), Tally(seed=3))

    save_file(weights, shards / "consolidated.safetensors")
    with pytest.raises(UsageError, match="several files"):
        stitch.load(build, shards, "cpu")
    index = {"weight_map": {key: f"{key}.safetensors" for key in weights}}
    (shards / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_matches(stitch.load(build, shards, "cpu"), Tally(seed=3))

    torch.save(weights, tmp_path / "pickled.pt")
    with pytest.raises(UsageError, match=r"pickled\.pt as safetensors"):
        stitch.load(build, tmp_path / "pickled.pt", "cpu")


def test_save_writes_the_present_weights_even_when_the_folder_is_gone(tally_for, device, tmp_path):
    source = Path(shutil.copytree(tally_for(device), tmp_path / "build"))
    fast = stitch.load(source, device=device)
    shutil.rmtree(source)
    fast.load_state_dict(Tally(seed=5).state_dict())
    fast(*example(2, device))
    fast.save(tmp_path / "deeper/saved")
    saved = stitch.load(tmp_path / "deeper/saved", device=device)
    assert_matches(saved, Tally(seed=5))
    assert saved.manifest.program.path == "../../tally.py"


@pytest.mark.parametrize("name", [folder.WEIGHTS, "src/steps/pick.cu", folder.MANIFEST])
def test_a_cut_off_or_missing_file_is_refused_by_name(build, name):
    (build / name).write_bytes((build / name).read_bytes()[:-9])
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        stitch.load(build, device="cpu")
    (build / name).unlink()
    with pytest.raises(UsageError, match=f"{name} is missing|has no {name}"):
        stitch.load(build, device="cpu")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": 99, "inputs": "unknown"}, "format version 99"),
        ({"inputs": "unknown"}, "damaged at inputs"),
        ({"draws": []}, "describe different models"),
        ({"files": {"../outside": "0"}}, "outside the build"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(build, fields, message):
    path = build / folder.MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(UsageError, match=message):
        stitch.load(build, device="cpu")


def test_a_build_with_a_damaged_file_runs_but_is_not_saved(build, tmp_path):
    path = build / folder.MANIFEST
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields | {"files": fields["files"] | {"plan.yaml": "0"}}))
    (build / "plan.yaml").write_text("damaged")
    fast = stitch.load(build, device="cpu")
    assert_matches(fast, Tally())
    with pytest.raises(UsageError, match=r"plan\.yaml is damaged"):
        fast.save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_build_says_which_gpu_and_cuda_it_needs():
    hopper, ampere = (
        tally_manifest(arch).model_copy(update={"cuda_version": "13.0"}) for arch in ("sm_90", "sm_80")
    )
    check_gpu(hopper, "13.2", (9, 0))
    check_gpu(ampere, "13.0", (9, 0))
    for manifest, cuda, gpu, message in [
        (hopper, "12.8", (9, 0), "needs CUDA 13"),
        (hopper, "13.0", (10, 0), "--arch sm_100"),
        (ampere, "13.0", (7, 5), "is for sm_80"),
    ]:
        with pytest.raises(HarnessError, match=message):
            check_gpu(manifest, cuda, gpu)


def test_a_device_that_is_not_there_is_named(build):
    with pytest.raises(HarnessError, match="no cuda:99"):
        stitch.load(build, device="cuda:99")
    with pytest.raises(UsageError, match="cannot run on 'gpu'"):
        stitch.load(build, device="gpu")


def test_what_a_build_cannot_do_is_refused_clearly(fast, device):
    x, index, total = example(2, device)
    result = fast(x.requires_grad_(), index, total)
    with pytest.raises(UsageError, match="no gradients"):
        result["y"].sum().backward()
    with pytest.raises(UsageError, match="no gradients"):
        fast.requires_grad_()
    with pytest.raises(UsageError, match="cannot move"):
        fast.half()
    with pytest.raises(UsageError, match="fork"):
        copy.deepcopy(fast)
    assert fast.to(device).float().eval() is fast


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_build_sits_inside_a_compiled_model_without_a_graph_break(fast, device, backend):
    def outer(model, x, index, total):
        model(x, index, total)  # only its effects are used
        result = model(x.sin(), index, total)
        return result["y"].cos() + result["calls"], total * 2

    compiled, model = torch.compile(outer, backend=backend, fullgraph=True, dynamic=True), Tally().to(device)
    for rows in (3, 5):
        torch.testing.assert_close(
            compiled(fast, *example(rows, device)), outer(model, *example(rows, device))
        )


def run_python(code):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout


def test_importing_stitch_imports_nothing_heavy():
    assert run_python("import stitch, sys; print({'torch', 'pydantic'} & sys.modules.keys())") == "set()\n"


def test_loading_imports_no_compiler_and_no_langgraph(tally_for, device):
    code = (
        f"import stitch, sys; stitch.load({str(tally_for(device))!r}, device={device!r}); print(*sys.modules)"
    )
    unwanted = {"langgraph", "torch._dynamo", "stitch.planning", "stitch.codegen", "stitch.frontend"}
    unwanted |= {"stitch.schedule", "stitch.kernels", "stitch.passes"}
    unwanted |= {"stitch.toolchain"} if device == "cuda" else set()
    assert not unwanted & set(run_python(code).split())
