from pathlib import Path

import pytest
import torch
import transformers

import stitch
from stitch.driver.causal_lm import _without_peers
from stitch.errors import UsageError
from stitch.frontend.causal_lm import CachedDecoder
from stitch.frontend.causal_lm_program import decoder_program
from stitch.frontend.paged_decoder import PagedDecoder
from stitch.kernels.gemm import sm90_resident
from stitch.kernels.registry import step_source
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from stitch.tuning.sizes import other_sizes
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.reference import Reference
from stitch.verify.timing import inputs_at
from tests.decoders import tiny
from tests.generation.builds import build_paged, expected_of, mask_of
from tests.support import DEVICES, capture_module

MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "phi": {},
    "phi3": {"sliding_window": 20},
    "olmo2": {},
    "granite": {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 20},
    "starcoder2": {"sliding_window": 20},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "cohere2": MIXED,
    "gemma2": {"attn_logit_softcapping": 1.0, "attn_implementation": "eager", **MIXED},
    "gemma3_text": {"head_dim": 16, **MIXED},
    "gpt_oss": {
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "experts_implementation": "batched_mm",
        **MIXED,
    },
}


def model_of(family):
    return tiny(family, tie_word_embeddings=False, **FAMILIES[family])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_paged_and_its_model_stays_as_it_was(family):
    model = model_of(family)
    attention = model.config._attn_implementation
    assert isinstance(decoder_program(model, 2, 70).module, PagedDecoder)
    assert model.config._attn_implementation == attention


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_transformers_past_the_window_and_the_page(family, device):
    model = model_of(family).to(device)
    lm = stitch.CausalLM(build_paged(model, 2, 80, prefill_chunk_size=32))
    prompts = torch.randint(1, 96, (2, 50))
    prompts[1, :41] = 0
    found = lm.generate(prompts, mask_of(prompts), max_new_tokens=30)
    assert torch.equal(found, expected_of(model, prompts, max_new_tokens=30))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_smollm2_chats_as_in_transformers(device):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name := "HuggingFaceTB/SmolLM2-135M-Instruct", local_files_only=True
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, local_files_only=True
        )
    except OSError:
        pytest.skip("needs SmolLM2 in the Hugging Face cache")
    lm, chat = stitch.CausalLM(build_paged(model.to(device).eval(), 1, 160)), []
    lm.generation_config = model.generation_config
    for question in ("Name three colours, and say where each is found in nature.", "Which is the rarest?"):
        chat.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(
            device
        )
        found = lm.generate(**inputs, max_new_tokens=30)
        assert torch.equal(found, model.generate(**inputs, max_new_tokens=30))
        chat.append({"role": "assistant", "content": tokenizer.decode(found[0, inputs.input_ids.shape[1] :])})


def test_a_decoder_made_in_inference_mode_can_be_captured():
    model = tiny("llama", num_hidden_layers=1)
    with torch.inference_mode():
        assert len(capture_module(*decoder_program(model, 1, 2)).graph.mutations) == 2


def test_a_model_that_cannot_be_paged_gets_a_static_cache():
    assert isinstance(decoder_program(tiny("llama").double(), 2, 16).module, CachedDecoder)
    model = tiny("diffllama")
    assert isinstance(decoder_program(model, 2, 16).module, CachedDecoder)
    with pytest.raises(UsageError, match=r"need a paged cache.*attends twice"):
        decoder_program(model, 2, 16, cache_tokens=64)


@pytest.mark.parametrize(
    "options",
    [{"cache_tokens": 15}, {"cache_tokens": 1e3}, {"prefill_chunk_size": 0}],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        stitch.compile_causal_lm(tiny("llama"), 2, 16, **options)


@pytest.mark.slow
def test_a_build_of_the_release_still_generates(tmp_path):
    stitch.CausalLM(stitch.load(Path(__file__).parent / "release/lm", device="cpu")).save(tmp_path / "lm")
    lm, prompts = (
        stitch.CausalLM(stitch.load(tmp_path / "lm", device="cpu")),
        torch.tensor([[5, 9, 17], [0, 7, 21]]),
    )
    assert (lm.is_paged, lm.max_batch, lm.max_length) == (False, 2, 12)
    found = lm.generate(prompts, mask_of(prompts), max_new_tokens=8)[:, 3:]
    # As that release and transformers gave them.
    assert found.tolist() == [[7, 8, 18, 14, 24, 15, 5, 14], [25, 8, 5, 16, 25, 8, 18, 14]]


def test_a_layer_of_qwen3_is_five_launches_and_prefetches_its_mlp():
    plan = make_plan(capture_module(*decoder_program(model_of("qwen3").bfloat16(), 2, 70)).graph, Target())
    first = [step for step in plan.steps if "layers_0" in step.name]
    assert [plan.heavy_op(step).op.kind.endswith("matmul") for step in first] == [
        True,
        False,
        True,
        True,
        True,
    ]
    assert first[1].strategy.name == "paged_flash_attention"
    assert {name for name in first[1].reads if plan.is_weight(name)} < set(first[3].reads)
    assert "ahead()" in step_source(plan, first[1])


def test_attention_leaves_room_and_the_memory_bus_to_resident_gemms(monkeypatch):
    monkeypatch.setattr(sm90_resident, "_L2_BYTES", 0)
    model = tiny("qwen3", head_dim=128, num_hidden_layers=1).bfloat16()
    plan = make_plan(capture_module(*decoder_program(model, 2, 70)).graph, Target())
    projection, attention = [step for step in plan.steps if "layers_0" in step.name][:2]
    assert (projection.strategy.name, attention.strategy.stages) == ("resident", 3)
    assert "ahead()" not in step_source(plan, attention)


def test_a_decoder_is_tuned_on_a_prompt_and_on_a_batch_of_rows():
    captured = capture_module(*decoder_program(tiny("llama", num_hidden_layers=1), 16, 600))
    prompt, batch = other_sizes(make_plan(captured.graph, Target()))
    assert (prompt, batch["tokens"]) == ({"tokens": 512, "results": 16}, 16)

    def rows_and_positions(sizes):
        inputs = inputs_at(Reference.of(captured), sizes, Randomness(torch.device("cpu"), 0, "test"))
        return inputs[2].tolist(), inputs[3].tolist()

    assert rows_and_positions(prompt) == ([15] * 512, list(range(512)))
    assert rows_and_positions(batch) == (list(range(16)), [300] * 16)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_an_fp8_cache_verifies_and_stays_near_the_models_logits(device):
    model = tiny("qwen3", head_dim=32, initializer_range=0.05).to(device, torch.bfloat16)
    lm = stitch.compile_causal_lm(model, 2, 70, quantize="fp8-kv-cache", budget=0, timing=False)
    assert {cache.dtype for cache in lm.module.extension.state().values()} == {torch.float8_e4m3fn}
    found = lm.generate(
        torch.arange(1, 61)[None], max_new_tokens=10, return_dict_in_generate=True, output_logits=True
    )
    expected = model(found.sequences[:, :-1]).logits[0, -10:].float()
    assert (torch.cat(found.logits) - expected).norm() < 0.1 * expected.norm()


def test_a_paged_decoder_that_is_asked_for_peers_builds_without_them_and_says_so():
    with pytest.warns(UserWarning, match="max_autotune"):
        options = _without_peers({"max_autotune": True, "budget": 3})
    assert options == {"peers": False, "max_autotune": False, "frozen_peers": False, "budget": 3}
