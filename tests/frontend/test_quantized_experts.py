"""Quantised experts: from `quantize` and from checkpoints, to a kernel that reads their codes."""

import json
import re
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import stitch
from stitch.errors import ProgramError
from stitch.frontend.causal_lm_checkpoint import load_checkpoint
from stitch.frontend.check import check_capture
from stitch.frontend.quantized.configs import read_format
from stitch.frontend.quantized.plain import runnable
from stitch.frontend.quantized.recipes import quantize
from stitch.ir import ops
from stitch.planning.planner import make_plan
from stitch.runtime.quantization import quantize_weight
from stitch.target.spec import Target
from tests.frontend.helpers import captured
from tests.frontend.test_experts import MIXTURES, SMALL
from tests.frontend.test_quantized_checkpoints import error, no_gradients  # noqa: F401
from tests.support import DEVICES

pytestmark = pytest.mark.usefixtures("no_gradients")

WIDTH, TOKENS = 128, torch.randint(1, 64, (2, 6), generator=torch.Generator().manual_seed(0))
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
CONFIGS = {
    "fp8 by block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8 static": {"quant_method": "fp8", "activation_scheme": "static"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32},
    "gptq act-order": {"quant_method": "gptq", "bits": 8, "group_size": 32},
    "awq": {"quant_method": "awq", "group_size": 64},
    "int8 by row": {
        "quant_method": "compressed-tensors",
        "config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}},
    },
}


def mixture(name, dtype=torch.bfloat16):
    torch.manual_seed(0)
    wide = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "initializer_range": 0.08, "use_cache": True}
    wide |= {"moe_intermediate_size": WIDTH} if "moe_intermediate_size" in MIXTURES[name] else {}
    config = transformers.AutoConfig.for_model(name, **SMALL | MIXTURES[name] | wide)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for bias in (x for key, x in model.state_dict().items() if key.endswith("bias")):
        bias.normal_(std=0.2)
    return model


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def random_layer(form, seed):
    """The tensors of a square layer. The `seed` decides what a gate and an up projection must share."""
    codes, groups = torch.randn(WIDTH, WIDTH), WIDTH // CONFIGS[form].get("group_size", WIDTH)
    scales = (torch.rand(groups, WIDTH) + 0.5).bfloat16() / 8
    if form.startswith("fp8"):
        layer = {"weight": (100 * codes).clamp(-448, 448).to(torch.float8_e4m3fn)}
        if form == "fp8 by block":
            return layer | {"weight_scale_inv": (torch.rand(1, 1) + 0.5) / 1000}
        return layer | {
            "weight_scale": (torch.rand(()) + 0.5) / 1000,
            "input_scale": torch.tensor(0.02 + seed / 500),
        }
    if form == "int8 by row":
        return {
            "weight": (30 * codes).clamp(-127, 127).to(torch.int8),
            "weight_scale": scales.T.contiguous() / 32,
        }
    if form == "awq":
        return {
            "qweight": words(WIDTH, WIDTH // 8),
            "qzeros": words(groups, WIDTH // 8),
            "scales": scales / 8,
        }
    bits, order = CONFIGS[form]["bits"], torch.randperm(WIDTH, generator=torch.Generator().manual_seed(seed))
    return {
        "qweight": words(WIDTH * bits // 32, WIDTH),
        "qzeros": words(groups, WIDTH * bits // 32),
        "scales": scales / 2 ** (bits - 1),
        "g_idx": (order if "order" in form else torch.arange(WIDTH)).int() // 32,
    }


def saved(folder, model, config, change):
    model.save_pretrained(folder)
    path, settings = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    save_file(change({key: x.clone() for key, x in load_file(path).items()}), path)
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return folder


def saved_apart(folder, name, form, spoil=lambda weights: None):
    """A folder with a quantised layer for each projection of each expert, and those layers by path."""
    layers = {}

    def change(weights):
        for key in [key for key in weights if re.search(r"\.experts\.\d", key)]:
            path, _ = key.removesuffix(".weight"), weights.pop(key)
            tensors = random_layer(form, int(path.split(".")[-2]))
            layers[".".join(path.split(".")[-2:])] = read_format(CONFIGS[form], "").layer(path, tensors)
            weights |= {f"{path}.{part}": x for part, x in tensors.items()}
        spoil(weights)
        return weights

    return saved(folder, mixture(name), CONFIGS[form], change), layers


def saved_mxfp4(folder, spoil=lambda weights: None):
    """A folder of gpt-oss, and the same model with the values of its codes."""
    model = mixture("gpt_oss")

    def change(weights):
        for key in [key for key in weights if re.search(r"experts\.\w+_proj$", key)]:
            count, depth, rows = weights.pop(key).shape
            blocks = torch.randint(256, (count, rows, depth // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            values = FP4[torch.stack([blocks & 15, blocks >> 4], -1).long()].flatten(3)
            model.get_parameter(key).copy_(torch.ldexp(values, scales[..., None].int() - 127).flatten(2).mT)
            weights |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        spoil(weights)
        return weights

    return saved(
        folder, model, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, change
    ), model


def routed_call(rows=9):
    return (
        torch.randn(rows, WIDTH).bfloat16(),
        torch.rand(rows, 8).topk(2).indices,
        torch.rand(rows, 2).bfloat16(),
    )


def assert_reads_codes(experts, codes):
    capture = captured(experts, *routed_call())
    check_capture(capture)
    plan = make_plan(capture.graph, Target())
    found = [node.op for step in plan.steps if (node := plan.heavy_op(step))]
    assert [op.weights.codes for op in found if isinstance(op, ops.PackedRoutedMatmul)] == [codes] * 2
    stored = sum(x.nbytes for x in plan.storages.values() if x.kind == "packed")
    assert stored < 1.3 * 8 * 3 * WIDTH * WIDTH * found[0].weights.bits / 8


@pytest.mark.parametrize(
    ("name", "form", "codes"),
    [
        ("deepseek_v3", "fp8 by block", "e4m3"),
        ("mixtral", "gptq", "int4"),
        pytest.param("mixtral", "fp8 static", "e4m3", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "gptq act-order", "int8", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "awq", "int4", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "int8 by row", "int8", marks=pytest.mark.slow),
    ],
)
def test_stacked_experts_give_what_their_own_layers_give(tmp_path, name, form, codes):
    folder, layers = saved_apart(tmp_path, name, form)
    experts, (x, chosen, shares) = load_checkpoint(folder).model.layers[0].mlp.experts, routed_call()
    gate, up, down = ("w1", "w3", "w2") if name == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    expected = torch.zeros(x.shape)
    for row, place in torch.ones_like(chosen).nonzero().tolist():
        own = [layers[f"{chosen[row, place]}.{projection}"] for projection in (gate, up, down)]
        expected[row] += shares[row, place] * own[2](
            torch.nn.functional.silu(own[0](x[row])) * own[1](x[row])
        )
    assert error(experts(x, chosen, shares), expected) < (0.03 if codes == "e4m3" else 0.01)
    assert_reads_codes(experts, codes)


def test_mxfp4(tmp_path):
    folder, wide = saved_mxfp4(tmp_path)
    experts, call = load_checkpoint(folder).model.layers[0].mlp.experts, routed_call()
    own = wide.model.layers[0].mlp.experts
    assert torch.equal(experts.down_proj.weights(torch.bfloat16).mT, own.down_proj)
    assert error(experts(*call), own(*call)) < 0.01
    assert_reads_codes(experts, "e2m1")


def test_the_fp8_experts_of_a_loaded_model_are_taken_and_left_as_they_are():
    from transformers.integrations.finegrained_fp8 import FP8Experts

    wide = mixture("qwen3_moe").model.layers[0].mlp.experts
    narrow = FP8Experts(wide.config, block_size=(128, 128))
    for name in ("gate_up_proj", "down_proj"):
        scales = getattr(narrow, f"{name}_scale_inv").uniform_(0.001, 0.002)
        getattr(narrow, name).copy_(getattr(wide, name) / scales.repeat_interleave(128, 1))
    call = routed_call()
    assert error(runnable(torch.nn.Sequential(narrow))[0](*call), wide(*call)) < 0.1
    assert type(narrow) is FP8Experts and narrow.down_proj.dtype == torch.float8_e4m3fn


PREFIX = "model.layers.0.mlp.experts."


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda w: [w.pop(k) for k in list(w) if k.startswith(f"{PREFIX}3.up_proj")],
            "expert 3's up_proj is missing",
        ),
        (lambda w: w[f"{PREFIX}2.up_proj.input_scale"].mul_(2), "differ in their input scale"),
        (
            lambda w: w.update({f"{PREFIX}1.down_proj.weight": w[f"{PREFIX}1.down_proj.weight"][1:]}),
            "their shapes",
        ),
    ],
)
def test_experts_that_do_not_stack_are_named(tmp_path, spoil, words):
    with pytest.raises(ProgramError, match=words):
        load_checkpoint(saved_apart(tmp_path, "qwen3_moe", "fp8 static", spoil)[0])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda w: w.pop(f"{PREFIX}down_proj_scales"), "the scales are not uint8"),
        (lambda w: w[f"{PREFIX}down_proj_scales"].fill_(255), "a scale is NaN"),
        (lambda w: w.pop(f"{PREFIX}gate_up_proj_blocks"), "only some of the projections"),
    ],
)
def test_damaged_mxfp4_is_named(tmp_path, spoil, words):
    with pytest.raises(ProgramError, match=words):
        load_checkpoint(saved_mxfp4(tmp_path, spoil)[0])


@cache
def narrowed(name, recipe):
    pytest.importorskip("torchao")
    model = mixture(name)
    return model, *quantize(model, recipe, ((TOKENS,), {"use_cache": False}))


@pytest.mark.parametrize(
    ("name", "recipe", "codes"),
    [
        ("gpt_oss", "int4", "int4"),
        pytest.param("qwen3_moe", "fp8", "e4m3", marks=pytest.mark.slow),
        pytest.param("mixtral", "int8", "int8", marks=pytest.mark.slow),
    ],
)
def test_a_recipe_narrows_each_expert_as_it_does_a_linear_layer(name, recipe, codes):
    model, plain, summary = narrowed(name, recipe)
    wide, narrow = (x.model.layers[0].mlp.experts for x in (model, plain))
    weight, layer = (
        wide.down_proj[3].mT if wide.is_transposed else wide.down_proj[3],
        torch.nn.Linear(1, 1, False),
    )
    layer.weight = torch.nn.Parameter(quantize_weight(weight, recipe), requires_grad=False)
    linear = stitch.frontend.quantized.plain.plain_model(layer)(torch.eye(WIDTH).bfloat16()).T
    assert error(narrow.down_proj.weights(torch.bfloat16, 3), linear) < 0.004 < error(weight, linear)
    assert summary.error > 0 and not any("experts" in path for path in summary.skipped)
    assert_reads_codes(narrow, codes)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "recipe"), [("gpt_oss", "int4"), ("qwen3_moe", "fp8")])
def test_a_narrowed_build_verifies_and_takes_wide_weights(device, name, recipe):
    pytest.importorskip("torchao")
    block, x = (
        mixture(name).model.layers[0].mlp.to(device),
        torch.randn(1, 20, WIDTH).to(device, torch.bfloat16),
    )
    fast = stitch.compile(block, (x,), quantize=recipe, budget=0, timing=False, profile=False)
    assert fast.report["quantization"]["layers"] == 2
    before = torch.utils._pytree.tree_leaves(fast(x))[0]
    block.experts.down_proj.mul_(2)
    getattr(block.experts, "down_proj_bias", torch.zeros(1)).mul_(2)
    fast.load_state_dict(block.state_dict())
    assert error(torch.utils._pytree.tree_leaves(fast(x))[0], 2 * before) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "form"), [("gpt_oss", "mxfp4"), ("mixtral", "gptq"), ("deepseek_v3", "fp8 by block")]
)
def test_a_checkpoint_builds_and_generates(tmp_path, device, name, form):
    folder = (saved_mxfp4(tmp_path) if form == "mxfp4" else saved_apart(tmp_path, name, form))[0]
    lm = stitch.compile_causal_lm(folder, 2, 48, device=device, budget=0, timing=False, profile=False)
    tokens = lm.generate(TOKENS.to(device), max_new_tokens=12, min_new_tokens=12).cpu()
    logits = load_checkpoint(folder)(tokens[:, :-1]).logits[:, -12:].float()
    chosen = logits.gather(2, tokens[:, -12:, None])[..., 0]
    # A near tie of a router may move a few tokens' logits.
    assert (chosen >= logits.topk(3).values[..., -1]).float().mean() > 0.9


@pytest.mark.slow
def test_experts_that_are_huge_once_widened_verify(tmp_path, monkeypatch):
    monkeypatch.setattr("stitch.verify.inputs.weights.MAX_KEPT_BYTES", 0)
    monkeypatch.setattr("stitch.verify.inputs.weights.LARGE", WIDTH * WIDTH)
    monkeypatch.setattr("stitch.reference.chunked.HUGE", 7 * WIDTH * WIDTH)
    monkeypatch.setattr("stitch.reference.chunked.CHUNK", 2 * WIDTH * WIDTH)
    block, x = (
        load_checkpoint(saved_mxfp4(tmp_path)[0]).model.layers[0].mlp,
        torch.randn(1, 3, WIDTH).bfloat16(),
    )
    checks = stitch.compile(block, (x,), budget=0, timing=False, profile=False).report["checks"]
    assert any("float64 ran in chunks" in check["reason"] for check in checks)
