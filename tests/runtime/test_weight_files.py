import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import stitch
from stitch.errors import HarnessError, UsageError
from stitch.runtime.weight_files import StoredTensor, open_weights, values_of, write_weights
from tests.runtime.handmade import Tally
from tests.runtime.test_module import assert_matches

MB = 2**20


def peak_growth(action):
    """How far the process's resident memory rises during `action`, in bytes."""

    def status(field):
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    try:
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
    except OSError:
        pytest.skip("This kernel cannot reset the peak of resident memory.")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def write_shards(folder, weights):
    for key, value in weights.items():
        save_file({key: value.clone()}, folder / f"{key}.safetensors")
    index = {"weight_map": {key: f"{key}.safetensors" for key in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def test_safetensors_reads_what_is_written_and_the_reverse(device, tmp_path):
    grid = torch.arange(15.0, device=device).reshape(3, 5)
    dtypes = "float64 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int16 int8 uint8 bool"
    weights = {name: grid.to(getattr(torch, name)) for name in dtypes.split()} | {
        "parameter": torch.nn.Parameter(grid),
        "transposed": grid.T,
        "row": grid[1],
        "one of a column": grid[:1, 2],
        "scalar": grid[2, 2],
        "expanded": grid[0, 1].expand(1),
        "empty": grid[:0],
        "negated": torch._neg_view(grid),
        'größe "quoted"': grid,
    }
    write_weights(tmp_path / "ours", weights)
    theirs = load_file(tmp_path / "ours")
    save_file(theirs, tmp_path / "theirs")
    for found in (theirs, open_weights(tmp_path / "theirs")):
        assert found.keys() == weights.keys()
        for key, weight in weights.items():
            assert (found[key].dtype, found[key].shape) == (weight.dtype, weight.shape)
            assert values_of(found[key]).double().tolist() == weight.double().tolist()

    write_weights(tmp_path / "none", {})
    assert load_file(tmp_path / "none") == {}
    with pytest.raises(HarnessError, match="Cannot write"):
        write_weights(tmp_path / "absent" / "file", weights)


def test_writing_and_reading_hold_one_tensor_at_a_time(tmp_path):
    # Each must be made dense to be written, and is too large for the allocator to keep when it is freed.
    weights = {str(i): torch.tensor(float(i)).expand(9 * MB) for i in range(5)}
    assert peak_growth(lambda: write_weights(tmp_path / "file", weights)) < 72 * MB
    stored, tops = open_weights(tmp_path / "file"), []
    assert peak_growth(lambda: tops.extend(values_of(x).max().item() for x in stored.values())) < 72 * MB
    assert tops == [0, 1, 2, 3, 4]
    (tmp_path / "file").unlink()


@pytest.fixture
def reads(monkeypatch):
    """For each read of a stored tensor, its key and the keys of earlier ones that were still held."""
    log, held, read = [], weakref.WeakValueDictionary(), StoredTensor.read

    def logged(stored):
        log.append((stored.key, set(held)))
        held[stored.key] = tensor = read(stored)
        return tensor

    monkeypatch.setattr(StoredTensor, "read", logged)
    return log


def test_each_weight_is_read_once_and_let_go(fast, reads, tmp_path):
    weights = {key: x.double() for key, x in Tally(seed=3).state_dict().items() if key != "same_table"}
    fast.load_state_dict(write_shards(tmp_path, weights))
    assert sorted(reads) == [("calls", set()), ("scale", set()), ("table", set())]
    assert_matches(fast, Tally(seed=3))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "table.safetensors is missing: there are 2 of the 3 shards"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "table.safetensors as safetensors"),
        (lambda path: save_file({"table": torch.ones(6)}, path), r"table must be float32\[5\]"),
        (lambda path: save_file({"tables": torch.ones(5)}, path), "Missing weights: table"),
        (lambda path: path.with_name("b.safetensors.index.json").touch(), "several indexes"),
        (lambda path: path.with_name("model.safetensors.index.json").write_text("{"), "index of shards"),
    ],
)
def test_a_bad_last_shard_is_refused_before_any_weight_is_read(fast, reads, tmp_path, damage, message):
    write_shards(tmp_path, {key: x for key, x in Tally(seed=3).state_dict().items() if key != "same_table"})
    damage(tmp_path / "table.safetensors")
    with pytest.raises(UsageError, match=message):
        fast.load_state_dict(tmp_path)
    assert reads == []
    assert_matches(fast, Tally())


def test_a_loaded_module_does_not_depend_on_its_files(tally_for, device, tmp_path):
    write_shards(tmp_path, Tally(seed=3).state_dict())
    (tmp_path / "._model.safetensors.index.json").write_bytes(b"\0\5\26\7")
    fast = stitch.load(tally_for(device), tmp_path, device)
    for path in tmp_path.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(dict(fast.state_dict()), dict(Tally(seed=3).state_dict()), check_device=False)
    assert_matches(fast, Tally(seed=3))
