import pytest
import torch
import transformers

import stitch
from stitch.errors import ProgramError, UsageError
from stitch.frontend import causal_lm
from stitch.frontend.causal_lm import CachedDecoder
from stitch.frontend.causal_lm_check import check_against_model
from tests.decoders import MASK, PROMPTS, SIZES, tiny

MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "phi": {},
    "qwen3": {},
    "mixtral": {"num_local_experts": 4},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "gemma2": MIXED,
    "gemma3_text": MIXED,
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1, **MIXED},
    # Its layers without RoPE scale each query by its place in the cache.
    "llama4_text": {
        "attention_chunk_size": 4, "no_rope_layers": [1, 0], "floor_scale": 4, "attn_scale": 1.0,
        "intermediate_size_mlp": 32, "num_local_experts": 2,
    },
}  # fmt: skip


def assert_follows_transformers(model, length=20):
    check_against_model(model, length)
    decoder, tokens, start = CachedDecoder(model, 2, length), PROMPTS, 0
    with torch.no_grad():
        while tokens.shape[1] < length:
            logits = decoder(tokens[:, start:], torch.tensor([start]), (1 - MASK).sum(1))
            start, tokens = tokens.shape[1], torch.column_stack([tokens, logits.argmax(1)])
    expected = model.generate(PROMPTS, attention_mask=MASK, max_length=length, eos_token_id=None)
    assert torch.equal(tokens, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cached_decoder_gives_the_models_tokens(family):
    model = tiny(family, **FAMILIES[family])
    assert_follows_transformers(model)
    check_against_model(model.bfloat16(), 40)


def test_a_window_in_the_text_config_is_kept():
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=SIZES | MIXED | {"tie_word_embeddings": False},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        tie_word_embeddings=False,
        initializer_range=0.3,
    )
    assert_follows_transformers(transformers.Gemma3ForConditionalGeneration(config).eval())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_the_check_sees_one_key_too_many_among_thousands(family, dtype, monkeypatch):
    settings = FAMILIES[family] | {"sliding_window": 4096, "initializer_range": 0.02}
    model = tiny(family, **settings).to(dtype)
    check_against_model(model, 4097)
    monkeypatch.setattr(causal_lm, "spans_of", lambda config, length: {"full_attention": None})
    with pytest.raises(ProgramError, match=r"After 4097 tokens.*window"):
        check_against_model(model, 4097)


def test_rounding_that_grows_over_many_layers_is_no_fault():
    model = tiny("mixtral", num_hidden_layers=16, hidden_size=64, num_local_experts=8)
    check_against_model(model.bfloat16(), 300)


def test_a_window_that_no_config_tells_of_is_refused():
    def look_back_six(module, args, kwargs):
        count, mask = kwargs["hidden_states"].shape[1], kwargs["attention_mask"]
        query, key = torch.arange(mask.shape[3])[-count:, None], torch.arange(mask.shape[3])
        return args, kwargs | {"attention_mask": mask.masked_fill(key < query - 6, -1e9)}

    model = tiny("llama", attn_implementation="eager")
    model.model.layers[1].self_attn.register_forward_pre_hook(look_back_six, with_kwargs=True)
    check_against_model(model, 7)
    with pytest.raises(ProgramError, match="other results"):
        stitch.compile_causal_lm(model, 1, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rope_that_changes_with_the_length_is_refused_past_that_length(dtype):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 1.1, 1.2, 1.3]}
    lengths = {"original_max_position_embeddings": 1024, "max_position_embeddings": 4096}
    model = tiny("phi3", rope_parameters=rope, initializer_range=0.02, **lengths).to(dtype)
    with pytest.raises(ProgramError, match="longrope"):
        stitch.compile_causal_lm(model, 1, 1025)
    check_against_model(model, 1024)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tiny("minimax", num_local_experts=2), "linear_attention layers"),
        (lambda: tiny("mamba").double(), "float64"),
        (lambda: tiny("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "dynamic RoPE"),
        (lambda: tiny("bert"), "not causal|no keys"),
        (lambda: tiny("llama").model, "not a transformers model that generates"),
        (lambda: torch.nn.Linear(2, 2), "not a transformers model that generates"),
        (lambda: tiny("gpt2", n_positions=8), "context is 8"),
        (lambda: tiny("llama").train(), "training mode"),
    ],
)
def test_other_models_are_refused_with_a_cause_and_a_fix(make, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        stitch.compile_causal_lm(make(), 1, 16)
    assert refusal.value.fix
