"""A model that stays on the host while it is built, with the thresholds lowered."""

import copy
import gc
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import stitch
from stitch import api
from stitch.cli import app
from stitch.driver import placement
from stitch.driver.options import BuildOptions
from stitch.errors import UsageError
from stitch.frontend.check import check_capture
from stitch.reference import chunked
from stitch.runtime import weights as store
from stitch.runtime.deferred import DeferredTensor, WeightCache
from stitch.verify.inputs import large, weights
from stitch.verify.verifier import Judge
from tests.decoders import MASK, PROMPTS, tiny
from tests.support import capture_module

PROGRAM = Path(__file__).parents[1] / "agents/small_program.py"


@pytest.fixture(autouse=True)
def real_proportions(monkeypatch):
    monkeypatch.setattr(weights, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(weights, "LARGE", 512)
    monkeypatch.setattr(large, "_WINDOW_STEP", 16 * 17)
    monkeypatch.setattr(placement, "LEAST_DEFERRED_BYTES", 1024)
    monkeypatch.setattr(store, "MOST_BYTES_PACKED_AT_ONCE", 0)


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32)).eval()


def test_a_stand_in_computes_as_its_model_and_holds_one_weight_at_a_time(device):
    model, tokens = tiny("llama", tie_word_embeddings=True), PROMPTS.to(device)
    cache = WeightCache(tokens.device)
    twin = placement.stand_in(model, cache)
    assert isinstance(twin.lm_head.weight, DeferredTensor)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    assert {x.device for x in twin.parameters()} == {tokens.device}
    assert all(type(x) is torch.nn.Parameter and x.is_cpu for x in model.parameters())
    with torch.no_grad():
        assert torch.equal(twin(tokens).logits, copy.deepcopy(model).to(device)(tokens).logits)
    assert cache.nbytes == model.lm_head.weight.nbytes


def test_a_cache_reads_again_only_what_it_has_no_room_for():
    cache, reads = WeightCache(torch.device("cpu"), capacity=40), []
    first, second, third = (
        cache.defer(torch.empty(10), lambda n=n: reads.append(n) or torch.full((10,), float(n)))
        for n in (1, 2, 3)
    )
    assert [int(x.sum()) for x in (first, second, second, third, first, second)] == [10, 20, 20, 30, 10, 20]
    assert reads == [1, 2, 3, 2]
    with pytest.raises(UsageError, match="writes to a weight"):
        first.data.zero_()
    cache.clear()
    assert cache.nbytes == 0 and int((first + third).sum()) == 40 and cache.nbytes == 40


def test_an_offloaded_capture_lets_go_of_its_weights_and_still_checks(device):
    model = mlp().to(device)
    captured = capture_module(model, [torch.randn(4, 32, device=device)], device=device)
    before = {key: x.clone() for key, x in captured.weights.items()}
    memory = torch.multiprocessing.reductions.StorageWeakRef(model[0].weight.untyped_storage())
    placement.offload(captured, captured.inputs[0].device)
    assert memory.expired() and placement.is_deferred(captured)
    assert all(torch.equal(captured.weights[key], x) for key, x in before.items())
    check_capture(captured)


def test_a_deferred_model_is_built_without_peers_and_profiles_and_the_notes_say_so():
    captured = placement.moved(capture_module(mlp(), [torch.randn(4, 32)]), WeightCache(torch.device("cpu")))
    options, notes = placement.affordable(BuildOptions(frozen_peers=True), captured, torch.device("cuda"))
    assert not (options.peers or options.extra_peers or options.profile) and options.timing
    assert "timed alone" in notes[0] and "Nsys" in notes[1]


def test_a_model_on_the_host_builds_and_keeps_its_own_weights(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(api, "_cache_for", lambda *_: WeightCache(torch.device("cpu")))
    model, x = mlp(), torch.randn(4, 32)
    thresholds = gc.get_threshold()
    fast = stitch.compile(model, (x,), device=device, timing=False, cache=False)
    assert gc.get_threshold() == thresholds
    with torch.no_grad():
        expected = model(x)
        model[0].weight.zero_()
    torch.testing.assert_close(fast(x.to(device)).cpu(), expected)
    assert all(weight.is_cpu for weight in model.parameters()) and fast.state_dict()["0.weight"].any()


@pytest.mark.slow
def test_a_large_programs_weights_wait_on_the_host_while_it_is_built_and_verified(
    device, monkeypatch, tmp_path
):
    monkeypatch.setattr(placement, "has_room", lambda *_: False)
    monkeypatch.setattr(placement, "LEAST_DEFERRED_BYTES", 0)
    references, verify = [], Judge.verify
    monkeypatch.setattr(
        Judge, "verify", lambda *args, **kw: references.append(args[0].reference) or verify(*args, **kw)
    )
    scale, out = {"scale": torch.arange(32.0)}, str(tmp_path / "out")
    save_file(scale, tmp_path / "model.safetensors")
    commands = (
        ["build", str(PROGRAM), "-o", out, "--weights", str(tmp_path), "--budget", "2"],
        ["verify", out, "--no-sanitizer"],
        ["verify", out, "--program", str(PROGRAM), "--no-sanitizer", "--no-timing"],
    )
    for command in commands:
        references.clear()
        result = CliRunner().invoke(app, [*command, "--device", device])
        assert result.exit_code == 0, result.output
        assert {type(reference.weights["scale"]) for reference in references} == {DeferredTensor}
    torch.testing.assert_close(dict(stitch.load(out, device=device).state_dict()), scale)


@pytest.mark.slow
def test_a_decoder_on_the_host_is_tuned_and_generates_its_models_tokens(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(api, "_cache_for", lambda *_: WeightCache(torch.device("cpu")))
    model = tiny("llama")
    # The vocabulary's matrices are huge, and the KV cache is bulky.
    monkeypatch.setattr(chunked, "HUGE", model.lm_head.weight.numel() - 1)
    monkeypatch.setattr(chunked, "CHUNK", 512)
    lm = stitch.compile_causal_lm(model, 2, 16, device=device, budget=3, cache=False)
    expected = model.generate(PROMPTS, attention_mask=MASK, max_new_tokens=6)
    assert torch.equal(lm.generate(PROMPTS, MASK, max_new_tokens=6).cpu(), expected)
