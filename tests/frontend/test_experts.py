"""Mixtures of experts: each form becomes a grouped matmul, and none holds a matrix for each token."""

import pytest
import torch
from torch.export import Dim

import stitch
from stitch.frontend.check import check_capture
from stitch.ir import ops
from stitch.ir.symbolic.expr import evaluate
from tests.frontend.helpers import assert_matches_eager, captured, nodes_of, plain
from tests.support import DEVICES, build_module

SMALL = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "use_cache": False,
    "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2,
    "pad_token_id": 0,
}  # fmt: skip
MIXTURES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "head_dim": 16, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16, "sliding_window": 4},
    "deepseek_v3": {
        "n_routed_experts": 8, "moe_intermediate_size": 16, "first_k_dense_replace": 0, "n_group": 2,
        "topk_group": 1, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}  # fmt: skip


def mixture(name, form=None, dtype=torch.float32):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL, **MIXTURES[name])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=form, dtype=dtype)
    for key, weight in model.named_parameters():
        if key.endswith("bias"):
            weight.data.normal_()
    return model.eval()


def test_a_model_that_loops_over_its_experts_is_captured_and_keeps_its_form():
    model = mixture("qwen3_moe", "eager")
    capture = captured(model, torch.randint(64, (2, 5)))
    assert len(nodes_of(assert_matches_eager(capture), ops.GroupedMatmul)) == 2
    experts = model.model.layers[0].mlp.experts
    assert experts.config is model.config and model.config._experts_implementation == "eager"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("name", MIXTURES)
def test_each_form_of_each_model_at_any_length(name, form):
    shapes = ({1: Dim("length", max=64)},)
    capture = captured(mixture(name, form), torch.randint(64, (2, 5)), dynamic_shapes=shapes)
    check_capture(capture)
    graph = assert_matches_eager(capture, {"length": 23}, atol=1e-4, rtol=1e-4)
    assert len(nodes_of(graph, ops.GroupedMatmul)) == 2
    gathered = [evaluate(node.type.numel, graph.example_sizes) for node in nodes_of(graph, ops.Gather)]
    assert max(gathered) < 20 * 16 * 32


SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "num_experts": 4, "expert_capacity": 3, "encoder_sparse_step": 1}
LOOPED = {
    "dbrx": {
        "vocab_size": 64, "d_model": 32, "n_heads": 2, "n_layers": 1, "initializer_range": 0.2,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 16, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "jetmoe": {**SMALL, "num_local_experts": 4, "kv_channels": 8, "num_attention_heads": 4},
    "llama4_text": {
        **SMALL, "num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 16,
        "output_router_logits": True,
    },
    "nllb-moe": SEQ2SEQ | {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16},
    "switch_transformers": SEQ2SEQ | {
        "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 2,
        "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1,
    },
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPED)
def test_a_model_that_has_no_batched_form_gets_one(name):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **LOOPED[name] | {"use_cache": False})
    model = transformers.AutoModel.from_config(config).eval()
    tokens = torch.randint(3, 64, (2, 9))
    capture = captured(model.encoder if config.is_encoder_decoder else model, tokens, torch.ones_like(tokens))
    check_capture(capture)
    assert len(nodes_of(assert_matches_eager(capture, atol=1e-4, rtol=1e-4), ops.GroupedMatmul)) >= 2
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("left", "right", "ends", "grouped"),
    [
        ((12, 8), (4, 8, 16), [3, 3, 10, 12], 1),
        ((3, 4, 8), (8, 12), [4, 4, 12], 1),
        ((4, 12), (12, 8), [4, 4, 12], 0),
        ((3, 4, 8), (3, 8, 4), None, 0),
    ],
)
def test_grouped_mm_in_each_of_its_ranks(left, right, ends, grouped):
    offsets = ends and torch.tensor(ends, dtype=torch.int32)
    operands = (torch.randn(left), torch.randn(right), offsets)
    capture = captured(lambda a, b, offs: torch.nn.functional.grouped_mm(a, b, offs=offs), *operands)
    assert len(nodes_of(assert_matches_eager(capture), ops.GroupedMatmul)) == grouped


def test_the_stand_in_of_transformers_gives_zeros_past_the_last_group():
    pytest.importorskip("transformers.integrations.moe")
    operands = (torch.randn(9, 5), torch.randn(3, 5, 7), torch.tensor([0, 4, 6], dtype=torch.int32))
    capture = captured(
        lambda x, w, offs: torch.ops.transformers.grouped_mm_fallback(x, w, offs=offs), *operands
    )
    assert len(nodes_of(assert_matches_eager(capture), ops.GroupedMatmul)) == 1


@pytest.mark.parametrize(
    ("function", "grouped"),
    [
        (lambda x, w, at: x @ w[at], 1),
        (lambda x, w, at: w[at] @ x.mT, 1),
        (lambda x, w, at: x @ w.index_select(0, at.abs()).mT[:, :, 1:], 1),
        (lambda x, w, at: x.view(3, 2, 2, 4) @ w[at.view(3, 2)], 1),
        (lambda x, w, at: x[:4] @ w.transpose(0, 1)[:, at[:4]], 0),
        (lambda x, w, at: x[:, :, :3] @ w[at, 1:], 1),
        (lambda x, w, at: x.repeat(1, 5, 1) @ w[at], 0),
    ],
)
def test_gathered_matrices_are_told_from_gathered_rows(function, grouped):
    capture = captured(
        function, torch.randn(6, 2, 4), torch.randn(5, 4, 4), torch.tensor([4, -1, 0, 2, 2, -3])
    )
    assert len(nodes_of(assert_matches_eager(capture), ops.GroupedMatmul)) == grouped


def test_a_tie_in_a_router_is_no_difference_from_the_model():
    def routed(scores, experts):
        return experts[scores.relu().topk(3).indices].sum(1), experts[(scores * 0).topk(1, largest=False)[1]]

    check_capture(captured(routed, torch.randn(16, 40) - 2, torch.randn(40, 4)))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("example", [2, 200])
def test_a_build_holds_no_matrix_for_each_row(device, example):
    model, weights = (
        plain(lambda x, w, at: (w[at] @ x[..., None]).relu()),
        torch.randn(8, 48, 64, device=device),
    )

    def call(rows):
        return torch.randn(rows, 64, device=device), weights, torch.randint(3, (rows,), device=device) * 3

    rows = Dim("rows", max=1024)
    fast = build_module(model, call(example), ({0: rows}, None, {0: rows}), device=device)
    for args in map(call, (1, 7, 500)):
        torch.testing.assert_close(fast(*args), model(*args), atol=1e-4, rtol=1e-4)
    stored = (fast.plan.graph[name] for step in fast.plan.steps for name in step.writes)
    assert max(evaluate(node.type.numel, {"rows": 1024}) for node in stored) < 1024 * 64 * 48 // 8


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "dtype", "length"),
    [("qwen3_moe", torch.bfloat16, 24), ("gpt_oss", torch.float32, 1), ("deepseek_v3", torch.float32, 24)],
)
def test_a_mixture_builds_and_verifies(device, name, dtype, length):
    model, tokens = mixture(name, dtype=dtype).to(device), torch.randint(64, (2, length), device=device)
    fast = stitch.compile(model, (tokens,), budget=0, timing=False, profile=False)
    assert fast.report["verdict"] == "pass" and not fast.report["fallbacks"]
