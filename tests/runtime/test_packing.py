"""Packing group by group, and the originals that a module keeps on the host."""

import ctypes
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from stitch.errors import UsageError
from stitch.runtime import devices, weights
from stitch.runtime.deferred import WeightCache
from stitch.runtime.native import Kind
from tests.support import DEVICES, build_module

LAYERS = 3


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(32, 32, bias=False) for _ in range(2))

    def forward(self, x):
        return x + self.gate(x).sigmoid() * self.up(x)


@pytest.fixture(scope="module", params=DEVICES)
def built(request):
    model = nn.Sequential(*(Gated() for _ in range(LAYERS))).to(request.param)
    x = torch.randn(2, 32, device=request.param)
    return model, x, build_module(model, [x], device=request.param).extension


def test_each_layer_is_a_group_with_its_own_tensors(built):
    library = built[2].library
    originals = [sorted(c.key for c in group if c.kind == Kind.WEIGHT) for group in library.pack_groups]
    assert originals == [[f"{layer}.gate.weight", f"{layer}.up.weight"] for layer in range(LAYERS)]
    assert sorted(c.key for group in library.pack_groups for c in group) == sorted(
        c.key for c in library.constants
    )
    assert not library.c.stitch_pack_group_tensors(LAYERS, ctypes.byref(ctypes.c_int32()))
    for group, message in ((LAYERS, "no such group"), (0, "No memory was given")):
        with pytest.raises(UsageError, match=message):
            library.call("pack_group", group, *devices.table_of({}), None, 0, None)


def test_only_one_groups_originals_are_held_at_a_time(built, monkeypatch):
    monkeypatch.setattr(weights, "MOST_BYTES_PACKED_AT_ONCE", 0)
    (model, x, template), alive, counts = built, weakref.WeakSet(), []

    def read(weight):
        alive.add((values := weight.clone()).untyped_storage())
        counts.append(len(alive))
        return values

    cache, extension = WeightCache(x.device), template.fork()
    extension.set_weights({k: cache.defer(w, lambda w=w: read(w)) for k, w in model.state_dict().items()})
    assert counts == [1, 2] * LAYERS and not alive
    torch.testing.assert_close(extension.run([x])[0], model(x), atol=1e-4, rtol=1e-4)


def test_what_is_ready_is_shared_and_the_rest_is_packed(built):
    model, x, first = built
    ready, second = first.tensors(), first.fork()
    missing, _ = ready.popitem()
    second.set_weights(model.state_dict(), ready=ready)
    assert {key for key, tensor in second.tensors().items() if tensor is not first.tensors()[key]} == {
        missing
    }
    assert torch.equal(second.run([x])[0], first.run([x])[0])


def test_a_clone_shares_memory_only_where_every_write_is_seen(monkeypatch):
    monkeypatch.setattr(weights, "LEAST_BYTES_SHARED", 0)
    original = torch.ones(8)
    clone = weights.copy_on_write(original)
    assert torch._C._data_address(clone) == torch._C._data_address(original)
    original.data.add_(1)
    assert clone.tolist() == [1] * 8
    known_to_numpy = torch.ones(8)
    known_to_numpy.numpy()
    others = (known_to_numpy, torch.from_numpy(np.ones(8)), torch.ones(8).share_memory_(), torch.ones(9)[1:])
    assert [weights.copy_on_write(x) for x in others] == [None] * 4


@pytest.mark.gpu
def test_a_staged_upload_gives_the_same_values():
    source = torch.randn(50_000_001)
    for dtype in (torch.float32, torch.bfloat16):
        target = devices.fill(torch.empty(source.shape, dtype=dtype, device="cuda"), source)
        assert torch.equal(target.cpu(), source.to(dtype))
