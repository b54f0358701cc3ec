"""The checks that compare a candidate with itself, on candidates in plain PyTorch and in this process."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from stitch.verify.exact.contrasts import Contrasts
from stitch.verify.exact.independence import check_independence
from stitch.verify.exact.storage import check_storage
from stitch.verify.guards import Stopped
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.weights import WeightSets
from stitch.verify.numerics.tails import check_tails
from stitch.verify.reference import Reference
from stitch.verify.trials import Trials
from stitch.workers.gpu_lock import GpuLock
from tests.support import capture_module

CPU = torch.device("cpu")


class InProcess:
    """Stands in for a session."""

    device, lock = CPU, GpuLock()

    def __init__(self, model, weights):
        self.model, self.weights = model, weights
        model.load_state_dict(weights)

    def making_room(self, *_):
        return torch.no_grad()

    def ask(self, _, method, *__, changes=None, inputs=None, **___):
        if method == "change_weights":
            return self.model.load_state_dict(self.weights | changes)
        return {"results": [self.model(*inputs)], "findings": {}}


def verdict(check, reference, model, seed):
    sets, random = WeightSets(reference, CPU, seed), Randomness(CPU, seed)
    weights = sets.get("own-scale", {})
    session = InProcess(model, weights.by_key)
    trials = Trials(reference, session, None, random)
    try:
        return check(Contrasts(trials, weights, sets.drawn, {})).status
    except Stopped as stopped:
        return stopped.check.status


def causal(layer, q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class Decoder(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.table = nn.Embedding(100, 32)
        self.layers = nn.ModuleList(nn.Linear(32, 96) for _ in range(depth))
        self.attend, self.stored = causal, lambda layer, weight: weight

    def forward(self, ids):
        x = self.table(ids)
        for layer, linear in enumerate(self.layers):
            qkv = functional.linear(
                functional.layer_norm(x, (32,)), self.stored(layer, linear.weight), linear.bias
            )
            x = x + self.attend(layer, *qkv.chunk(3, -1))
        return x


def decoder(depth):
    model = Decoder(depth).bfloat16()
    return model, Reference.of(capture_module(model, [torch.randint(100, (2, 24))]))


def changed(model, **parts):
    model = copy.deepcopy(model)
    vars(model).update(parts)
    return model


def one_maximum_for_all_rows(layer, q, k, v):
    scores = q.float() @ k.float().mT / 32**0.5
    weights = (scores - scores.max()).exp().tril().to(v.dtype).float()
    return (weights @ v.float() / weights.sum(-1, keepdim=True)).to(v.dtype)


def with_noise(layer, q, k, v):
    wide = causal(layer, q.float(), k.float(), v.float())
    return (wide * (1 + 1e-4 * torch.randn_like(wide))).to(v.dtype)


def leaking_in(wrong_layer):
    def attend(layer, q, k, v):
        is_seen = torch.ones(24, 24, dtype=torch.bool).tril(int(layer == wrong_layer))
        return functional.scaled_dot_product_attention(q, k, v, is_seen)

    return attend


def int8_in(wrong_layer):
    def stored(layer, weight):
        step = weight.float().abs().amax(0) / 127
        return ((weight / step).round() * step).to(weight.dtype) if layer == wrong_layer else weight

    return stored


@pytest.mark.parametrize(("depth", "seeds"), [(2, 1), pytest.param(8, 5, marks=pytest.mark.slow)])
def test_noise_passes_and_one_wrong_layer_fails(depth, seeds):
    model, reference = decoder(depth)
    for check, parts, wanted in [
        (check_independence, {}, "pass"),
        (check_independence, {"attend": one_maximum_for_all_rows}, "pass"),
        (check_independence, {"attend": with_noise}, "pass"),
        (check_independence, {"attend": leaking_in(0)}, "fail"),
        (check_independence, {"attend": leaking_in(depth - 1)}, "fail"),
        (check_storage, {}, "pass"),
        (check_storage, {"attend": with_noise}, "pass"),
        (check_storage, {"stored": int8_in(1)}, "fail"),
    ]:
        found = {verdict(check, reference, changed(model, **parts), seed) for seed in range(seeds)}
        assert found == {wanted}, (check.__name__, parts)


class WeakBranch(nn.Module):
    """Adds a part of each sequence's last row, or of the first sequence's, far below bf16's rounding."""

    def __init__(self, source=slice(None), noise=0.0):
        super().__init__()
        self.source, self.noise = source, noise

    def forward(self, x):
        total = x.float().tanh() + x[self.source, -1:].float() / 4096
        return (total + self.noise * torch.randn_like(total) if self.noise else total).to(x.dtype)


@pytest.mark.parametrize("seeds", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_a_leak_far_below_a_rounding_fails_and_noise_of_that_size_passes(seeds):
    torch.manual_seed(0)
    reference = Reference.of(capture_module(WeakBranch(), [torch.randn(4, 4, 32).bfloat16()]))
    for model, wanted in ((WeakBranch(slice(1)), "fail"), (WeakBranch(noise=1 / 4096), "pass")):
        assert {verdict(check_independence, reference, model, seed) for seed in range(seeds)} == {wanted}


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 128), nn.Linear(128, 32)
        self.form = "none"

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x)), approximate=self.form))


class Widened(Mlp):
    def forward(self, x):
        return Mlp.forward(self.float(), x.float()).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_other_form_of_gelu_fails_in_16_bits(dtype):
    model = Mlp().to(dtype)
    reference = Reference.of(capture_module(model, [torch.randn(8, 32, dtype=dtype)]))
    candidates = (changed(model), Widened(), changed(model, form="tanh"))
    assert [verdict(check_tails, reference, x, 0) for x in candidates] == ["pass", "pass", "fail"]
