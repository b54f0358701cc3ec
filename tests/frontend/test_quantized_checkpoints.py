"""Quantised checkpoints give what the libraries that wrote them give."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import stitch
from stitch.errors import ProgramError, UsageError
from stitch.frontend.causal_lm_checkpoint import load_checkpoint
from stitch.frontend.check import check_capture
from stitch.frontend.quantized.layers import QuantizedLinear
from stitch.frontend.quantized.plain import runnable
from tests.decoders import PROMPTS, tiny
from tests.frontend.helpers import captured

STORED = Path(__file__).parent / "checkpoints"
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
PRESETS = ["W4A16", "W4A16_ASYM", "W8A16", "W3A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def error(result, reference):
    return float((result.double() - reference.double()).norm() / reference.double().norm())


def llama():
    return tiny("llama", initializer_range=0.1, attention_bias=True, **SIZES)


def calibrated(scheme):
    """A model that compressed-tensors has given scales, and that quantises in each call."""
    library = pytest.importorskip("compressed_tensors.quantization")
    model, groups = llama(), {scheme: ["Linear"]} if isinstance(scheme, str) else {"group_0": scheme}
    config = library.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    for layer in (x for x in model.modules() if hasattr(x, "quantization_scheme")):
        rows, groups = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = layer.weight.view(rows, layer.out_features // rows, groups, -1)
        ranges = {"weight": (blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights)}
        if hasattr(layer, "input_scale"):
            ranges["input"] = (
                torch.tensor(-2.0),
                torch.tensor(3.0),
                layer.quantization_scheme.input_activations,
            )
        for name, arguments in ranges.items():
            for part, value in zip(
                ("scale", "zero_point"), library.utils.calculate_qparams(*arguments), strict=True
            ):
                if (target := getattr(layer, f"{name}_{part}", None)) is not None:
                    target.data = value.view(target.shape).to(target.dtype)
        if layer.bias is not None:
            layer.bias.normal_()
        layer.quantization_status = library.QuantizationStatus.FROZEN
    return model


def save_compressed(model, folder):
    from compressed_tensors import ModelCompressor

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def save_fp8(folder):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, config = llama(), transformers.FineGrainedFP8Config()
    weights, quantize = model.state_dict(), Fp8Quantize(SimpleNamespace(quantization_config=config))
    weights |= quantize.convert({key: [x] for key, x in weights.items() if key.endswith("proj.weight")})
    model.config.quantization_config = config
    model.save_pretrained(folder, state_dict=weights)
    return folder


@pytest.mark.parametrize("name", ["gptq", "gptq_act_order", "gptq_3_bits", "awq"])
def test_gptq_and_awq(name):
    model = load_checkpoint(STORED / name)
    assert error(model(PROMPTS).logits, load_file(STORED / name / "logits.safetensors")["logits"]) < 3e-3
    assert model.lm_head.weight is model.model.embed_tokens.weight
    check_capture(captured(model.model.layers[0].mlp.down_proj, torch.randn(3, 96).half()))


STATIC_INT8 = {
    "targets": ["re:.*proj"],
    "weights": {"num_bits": 8, "strategy": "tensor"},
    "input_activations": {"num_bits": 8, "strategy": "tensor", "symmetric": False},
}


@pytest.mark.parametrize("scheme", [*PRESETS, pytest.param(STATIC_INT8, id="static int8")])
def test_compressed_tensors(scheme, tmp_path):
    model = calibrated(scheme)
    expected = model(PROMPTS).logits
    assert error(runnable(model)(PROMPTS).logits, expected) < 2e-3
    loaded = load_checkpoint(save_compressed(model, tmp_path))
    assert error(loaded(PROMPTS).logits, expected) < 2e-3
    check_capture(captured(loaded.model.layers[0].self_attn.o_proj, torch.randn(3, 256)))


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "FP8_DYNAMIC"])
def test_a_model_that_transformers_loaded_is_left_as_it_is(scheme, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_compressed(calibrated(scheme), tmp_path))
    keys = list(model.state_dict())
    before = runnable(model)(PROMPTS).logits
    assert list(model.state_dict()) == keys
    expected = model(PROMPTS).logits  # This call decompresses it.
    assert error(before, expected) < 2e-3
    assert error(runnable(model)(PROMPTS).logits, expected) < 2e-3


def test_fine_grained_fp8(tmp_path):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    ours = load_checkpoint(save_fp8(tmp_path)).model.layers[0].mlp.down_proj
    wide = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=wide)
    # Each group of these is on its own grid already, so quantising it changes nothing.
    codes = (torch.randn(3, 2, 128) * 50).index_fill(2, torch.tensor(0), 448).to(torch.float8_e4m3fn)
    x = (codes.float() * torch.rand(3, 2, 1)).flatten(1)
    weight = theirs.model.layers[0].mlp.down_proj.weight
    assert error(ours(x), F.linear(x, weight.float())) < 3e-3
    assert 0.01 < error(ours(y := torch.randn(3, 256)), F.linear(y, weight.float())) < 0.04

    loaded = FP8Linear(256, 128, block_size=(128, 128))
    loaded.load_state_dict(ours.state_dict())
    assert torch.equal(runnable(loaded)(x), ours(x))


def packed_by_a_library(layer, forward):
    kind = type("QuantLinear", (nn.Module,), {"__module__": "gptqmodel.nn_modules", "forward": forward})
    module = kind()
    module.bits, module.group_size, module.bias = 4, 32, None
    for name, tensor in layer.named_parameters():
        module.register_buffer(name, tensor.detach())
    return module


@pytest.mark.parametrize("name", ["gptq_act_order", "awq"])
def test_a_packed_layer_is_read_only_in_a_layout_that_gives_its_results(name):
    layer, x = load_checkpoint(STORED / name).model.layers[0].mlp.down_proj, torch.randn(2, 96).half()
    own = runnable(packed_by_a_library(layer, lambda _, x: layer(x)))
    assert isinstance(own, QuantizedLinear) and torch.equal(own(x), layer(x))
    with pytest.raises(ProgramError, match="Pass the checkpoint's folder"):
        runnable(packed_by_a_library(layer, lambda _, x: layer(x).flip(-1)))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    with torch.no_grad():
        compressed = save_compressed(calibrated("W4A16_ASYM"), tmp_path_factory.mktemp("compressed"))
    stored = {name: STORED / name for name in ("gptq", "gptq_act_order", "awq")}
    return stored | {"compressed": compressed, "fp8": save_fp8(tmp_path_factory.mktemp("fp8"))}


GONE = object()
GROUP = "config_groups.group_0"


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("gptq", "quant_method", "bitsandbytes"),
        ("gptq", "quant_method", GONE),
        ("gptq", "quant_method", "compressed"),
        ("gptq", "bits", 5),
        ("gptq", "bits", 8),
        ("gptq", "bits", GONE),
        ("gptq", "group_size", 64),
        ("gptq", "group_size", 0),
        ("gptq", "group_size", "many"),
        ("gptq", "checkpoint_format", "marlin"),
        ("awq", "version", "gemv"),
        ("awq", "zero_point", False),
        ("awq", "group_size", 16),
        ("fp8", "weight_block_size", [128]),
        ("fp8", "weight_block_size", [64, 128]),
        ("fp8", "activation_scheme", "sometimes"),
        ("fp8", "activation_scheme", "static"),
        ("fp8", "scale_fmt", "ue8m0"),
        ("compressed", "format", "nvfp4-pack-quantized"),
        ("compressed", "config_groups", {}),
        ("compressed", "kv_cache_scheme", {"num_bits": 8}),
        ("compressed", "transform_config", {"config_groups": {"u": {}}}),
        ("compressed", f"{GROUP}.targets", ["re:("]),
        ("compressed", f"{GROUP}.targets", ["Embedding"]),
        ("compressed", f"{GROUP}.weights.strategy", "spiral"),
        ("compressed", f"{GROUP}.weights.num_bits", 16),
        ("compressed", f"{GROUP}.weights.num_bits", 8),
        ("compressed", f"{GROUP}.weights.group_size", 64),
        ("compressed", f"{GROUP}.weights.symmetric", True),
    ],
)
def test_a_bad_config_is_refused_by_its_field(folders, tmp_path, name, field, value):
    path = shutil.copytree(folders[name], tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    *parents, last = field.split(".")
    section = config["quantization_config"]
    for parent in parents:
        section = section[parent]
    section[last] = value
    if value is GONE:
        del section[last]
    path.write_text(json.dumps(config))
    with pytest.raises(
        ProgramError, match=rf"quantization_config.*\b{last}\b|\b{last}\b.*quantization_config"
    ):
        load_checkpoint(path.parent)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("gptq", "scales", None, r"up_proj\.scales is missing"),
        ("gptq", "bias", torch.ones_like, r"Unexpected: .*up_proj\.bias"),
        ("gptq_act_order", "g_idx", torch.zeros_like, "g_idx does not put the inputs in groups of 32"),
        ("fp8", "weight_scale_inv", None, r"up_proj\.weight is quantised .* no weight_scale_inv"),
        ("compressed", "weight_packed", lambda x: x[:, 1:].clone(), r"weight_packed is int32\[256, 15\]"),
    ],
)
def test_damaged_weights_are_named(folders, tmp_path, name, key, change, message):
    path = shutil.copytree(folders[name], tmp_path / "model") / "model.safetensors"
    weights, key = (
        {name: x.clone() for name, x in load_file(path).items()},
        f"model.layers.0.mlp.up_proj.{key}",
    )
    old = weights.pop(key)
    save_file(weights | ({key: change(old)} if change else {}), path)
    with pytest.raises(UsageError, match=message):
        load_checkpoint(path.parent)


def test_experts_that_the_model_does_not_have_are_refused(folders, tmp_path):
    path = shutil.copytree(folders["fp8"], tmp_path / "model") / "model.safetensors"
    save_file({key.replace("mlp.", "mlp.experts.0."): x.clone() for key, x in load_file(path).items()}, path)
    with pytest.raises(UsageError, match="do not fit its config"):
        load_checkpoint(path.parent)


def test_shards_and_the_fp8_of_vllm(folders, tmp_path):
    """Its scales are by tensor, and have other names. A layer's tensors may lie in different shards."""
    folder = shutil.copytree(folders["fp8"], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}
    (folder / "config.json").write_text(json.dumps(config))
    stored = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    layers = [key.removesuffix("weight_scale_inv") for key in stored if key.endswith("_inv")]
    shards = {
        "a.safetensors": {key: x for key, x in stored.items() if not key.endswith("_inv")},
        "b.safetensors": {
            f"{x}{name}_scale": torch.tensor(0.5) for x in layers for name in ("weight", "input")
        },
    }
    (folder / "model.safetensors").unlink()
    for name, weights in shards.items():
        save_file(weights, folder / name)
    index = {"weight_map": {key: name for name, weights in shards.items() for key in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    layer, x = load_checkpoint(folder).model.layers[0].mlp.up_proj, torch.tensor([1.0, 1000.0] * 64)
    torch.testing.assert_close(layer(x), x.clamp_max(224) @ layer.weight.float().t() * 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq_act_order", "awq", "compressed", "fp8"])
def test_a_folder_builds_and_generates(folders, name, device, tmp_path):
    built = stitch.compile_causal_lm(folders[name], 1, 16, device=device, budget=0, peers=False)
    built.save(tmp_path / "build")
    tokens = stitch.CausalLM(stitch.load(tmp_path / "build", device=device)).generate(
        PROMPTS[:1].to(device), max_new_tokens=4, do_sample=False
    )
    logits = load_checkpoint(folders[name])(tokens.cpu()).logits[0, -5:-1].float()
    chosen = logits.gather(1, tokens.cpu()[0, -4:, None])[:, 0]
    assert (logits.amax(1) - chosen <= 0.15 * logits.std()).all()
