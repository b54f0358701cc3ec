"""Quantised models from end to end: `quantize`, its report, and the weights of such a build."""

import json
import warnings

import pytest
import torch

import stitch
from stitch.backend import FallbackWarning
from stitch.errors import UsageError
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.frontend.program.source import read_source, run_source
from stitch.runtime.weight_files import write_weights
from tests.cli.test_commands import stitch as command
from tests.decoders import PROMPTS, tiny
from tests.frontend.helpers import Function
from tests.frontend.test_quantized import attend, error, heads
from tests.quantized import SCHEMES, block

pytestmark = pytest.mark.slow
UNTIMED = {"budget": 0, "timing": False}

PROGRAM = """
import torch
from tests.quantized import SCHEMES, Block

scheme = ""

class Model(Block):
    def __init__(self):
        super().__init__()
        if scheme:
            SCHEMES[scheme](self.bfloat16())

def get_inputs():
    return [torch.randn(2, 9, 128)]
"""


def narrowed(model, x, recipe):
    return Program.from_module(model, x, options=ProgramOptions(quantize=recipe))


@pytest.mark.parametrize("recipe", ["fp8", "int8", "int4"])
@torch.no_grad()
def test_a_build_saves_loads_and_takes_new_weights(recipe, device, tmp_path):
    model, x = block(device)
    fast = stitch.compile(model, (x,), quantize=recipe, **UNTIMED)
    assert type(model.gate.weight) is torch.nn.Parameter
    assert fast.report["quantization"]["error"] == pytest.approx(error(fast(x), model(x)), rel=0.3)

    fast.save(tmp_path / "build")
    assert torch.equal(stitch.load(tmp_path / "build", device=device)(x), fast(x))
    stored = sum(x.nbytes for x in fast.state_dict().values())
    assert recipe == "int4" or stored < 0.55 * sum(x.nbytes for x in model.parameters())

    other, _ = block(device, seed=1)
    narrow = narrowed(other, x, recipe)
    write_weights(tmp_path / "wide.safetensors", other.state_dict())
    for weights in (other.state_dict(), narrow.peer.state_dict(), narrow.model.state_dict()):
        fast.load_state_dict(model.state_dict())
        fast.load_state_dict(weights)
        assert error(fast(x), narrow.model(x)) < 0.01 < error(fast(x), model(x))
    assert torch.equal(stitch.load(tmp_path / "build", tmp_path / "wide.safetensors", device)(x), fast(x))


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_each_of_torchaos_schemes_verifies_and_takes_no_wide_weights(scheme, device):
    model, x = block(device)
    wide = model.state_dict()
    SCHEMES[scheme](model)
    fast = stitch.compile(model, (x,), **UNTIMED)
    assert fast.report["quantization"] is None
    with pytest.raises(UsageError, match="_weight_qdata"):
        fast.load_state_dict(wide)


def test_fp8_attention_verifies(device):
    operands = heads(device=device)
    fast = stitch.compile(Function(attend), operands, quantize="fp8-attention", **UNTIMED)
    assert 0.01 < error(fast(*operands), attend(None, *operands)) < 0.08


@torch.no_grad()
def test_a_decoder_generates(device):
    model = tiny("llama", hidden_size=128, intermediate_size=128, num_hidden_layers=1).to(
        device, torch.bfloat16
    )
    built = stitch.compile_causal_lm(model, 1, 16, quantize="int8", **UNTIMED)
    tokens = built.generate(PROMPTS[:1].to(device), max_new_tokens=4, do_sample=False)
    logits = model(tokens).logits[0, -5:-1].float()
    assert (logits.amax(1) - logits.gather(1, tokens[0, -4:, None])[:, 0] <= 0.3 * logits.std()).all()


@pytest.mark.parametrize("flags", [["--quantize", "fp8"], ["--set", "scheme=int8 weights"]])
@torch.no_grad()
def test_the_commands_and_model_new(flags, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    common, build = ["--device", "cpu", "--json"], tmp_path / "build"
    built = command("build", program, "-o", build, "--dtype", "bf16", *flags, *common)
    assert built.exit_code == 0, built.output
    assert bool(json.loads(built.stdout)["quantization"]) == ("--quantize" in flags)
    verified = command("verify", build, "--program", program, "--no-sanitizer", *common)
    assert verified.exit_code == 0, verified.output

    model_new = run_source(build / "model_new.py", read_source(build / "model_new.py"), {}).ModelNew()
    model_new.to(torch.bfloat16)
    other, x = block(seed=1)
    fast = stitch.load(build, device="cpu")
    if "--quantize" not in flags:
        SCHEMES["int8 weights"](other)
    for each in (model_new, fast):
        each.load_state_dict(other.state_dict())
    assert torch.equal(model_new(x), fast(x))


def test_a_candidate_that_holds_torchaos_tensors_gets_the_references_weights(tmp_path):
    text = PROGRAM.replace('scheme = ""', 'scheme = "int8 weights"')
    (program := tmp_path / "program.py").write_text(text)
    (candidate := tmp_path / "candidate.py").write_text(f"{text}\nModelNew = Model\n")
    flags = ["--dtype", "bf16", "--device", "cpu", "--allow-fallback", "--json"]
    report = json.loads(command("verify", program, "--candidate", candidate, *flags).stdout)
    statuses = {check["id"]: check["status"] for check in report["checks"]}
    assert statuses["numbers"] == statuses["weights"] == "pass", report["checks"]


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("scheme", ["fp8 by row", "int8 weights"])
@torch.no_grad()
def test_the_back_end_takes_torchaos_tensors(scheme, freezing, device):
    torch._dynamo.reset()
    for seed in range(2):
        model, x = block(device, seed=seed)
        SCHEMES[scheme](model)
        compiled = torch.compile(model, backend="stitch", options=UNTIMED | {"freezing": freezing})
        with warnings.catch_warnings(action="error", category=FallbackWarning):
            assert error(compiled(x), model(x)) < 0.01
