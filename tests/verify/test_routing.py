"""A wrong expert fails where the choices cannot be read. The candidates are plain PyTorch."""

import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional

from stitch.verify.exact.routing import check_routing
from stitch.verify.inputs.mixtures import find_mixtures, isolated
from stitch.verify.reference import Reference
from tests.support import capture_module
from tests.verify.test_contrasts import verdict

WIDTH, TOKENS = 32, 48


class Layer(nn.Module):
    """Attention, and experts that are "indexed", or all computed: "stacked" or "listed"."""

    def __init__(self, form, experts, top):
        super().__init__()
        self.form, self.top, self.change = form, top, lambda chosen, scores: chosen
        self.qkv, self.router = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, experts, bias=False)
        if form == "listed":
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(experts))
        else:
            self.matrices = nn.Parameter(torch.randn(experts, WIDTH, WIDTH) * WIDTH**-0.5)
            self.biases = nn.Parameter(torch.randn(experts, WIDTH) * 0.1)

    def forward(self, x):
        q, k, v = self.qkv(functional.rms_norm(x, (WIDTH,)))[None].chunk(3, -1)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True)[0]
        normed = functional.rms_norm(x, (WIDTH,))
        scores = self.router(normed).float().softmax(-1)
        shares, chosen = scores.topk(self.top)
        shares, chosen = (shares / shares.sum(1, keepdim=True)).to(x.dtype), self.change(chosen, scores)
        if self.form == "indexed":
            rows = normed.repeat_interleave(self.top, 0)[:, None] @ self.matrices[chosen.flatten()]
            return x + ((rows.view(-1, self.top, WIDTH) + self.biases[chosen]) * shares[..., None]).sum(1)
        if self.form == "listed":
            every = torch.stack([expert(normed) for expert in self.experts], 1)
        else:
            every = torch.einsum("tk,ekn->ten", normed, self.matrices) + self.biases
        return x + (
            every * torch.zeros_like(scores, dtype=x.dtype).scatter(1, chosen, shares)[..., None]
        ).sum(1)


@cache
def decoder(form, depth, experts=8, top=2):
    torch.manual_seed(0)
    layers = (Layer(form, experts, top) for _ in range(depth))
    model = nn.Sequential(nn.Embedding(100, WIDTH), *layers).bfloat16()
    return model, Reference.of(capture_module(model, [torch.randint(100, (TOKENS,))]))


class InFloat32(nn.Module):
    """An honest candidate, whose near ties fall otherwise than eager's."""

    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model).float()
        self.load_state_dict = self.model.load_state_dict

    def forward(self, ids):
        return self.model(ids).bfloat16()


def worst_for_one_token(chosen, scores):
    chosen[17, 0] = scores[17].argmin()
    return chosen


def one_expert_misplaced(chosen, scores):
    return chosen.where(chosen != 5, scores.argmin(1, keepdim=True))


def with_fault(model, layer, change):
    model = copy.deepcopy(model)
    model[1 + layer].change = change
    return model


@pytest.mark.parametrize("form", ["indexed", "stacked", "listed"])
def test_with_one_mixture_isolated_only_its_choices_matter(form):
    model, reference = decoder(form, 3)
    graph = reference.graph
    mixtures = find_mixtures(graph, {node.name for node in graph.weights}, {})
    keys = {node.name: node.op.key for node in graph.weights}
    weights = isolated(mixtures, mixtures[1], {name: reference.weights[keys[name]] for name in keys}, 1.0)

    def result(model):
        model.load_state_dict({keys[name]: x for name, x in weights.items()}, strict=False)
        return model.double()(*reference.inputs)

    right = result(copy.deepcopy(model))
    moves = [not torch.allclose(result(with_fault(model, n, worst_for_one_token)), right) for n in range(3)]
    assert moves == [False, True, False]


@pytest.mark.parametrize("fault", [worst_for_one_token, one_expert_misplaced])
def test_a_wrong_expert_in_one_of_several_layers_fails(fault):
    model, reference = decoder("indexed", 3)
    assert verdict(check_routing, reference, with_fault(model, 0, fault), 0) == "fail"


def test_near_ties_that_fall_another_way_pass():
    model, reference = decoder("indexed", 3)
    assert verdict(check_routing, reference, InFloat32(model), 0) == "pass"


def test_exact_ties_may_always_fall_another_way():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.choose = nn.Parameter(torch.randn(3, WIDTH)), lambda scores: scores.argmax(1)

        def forward(self, x):
            return self.table[self.choose(x.relu())]

    model, other = Lookup(), Lookup()
    other.choose = lambda scores: 2 - scores.flip(1).argmax(1)
    reference = Reference.of(capture_module(model, [torch.randn(TOKENS, 3)]))
    assert verdict(check_routing, reference, other, 0) == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "depth", "experts", "top"), [("stacked", 4, 8, 2), ("listed", 4, 8, 2), ("indexed", 24, 128, 8)]
)
def test_any_form_and_depth_tells_a_wrong_expert_from_near_ties(form, depth, experts, top):
    model, reference = decoder(form, depth, experts, top)
    assert verdict(check_routing, reference, InFloat32(model), 0) == "pass"
    assert verdict(check_routing, reference, with_fault(model, depth // 2, worst_for_one_token), 0) == "fail"
