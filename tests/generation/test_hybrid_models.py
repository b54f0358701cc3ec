"""Generation with models that have recurrent layers."""

import pytest
import torch

import stitch
from stitch.errors import ProgramError
from stitch.frontend.causal_lm_program import decoder_program
from stitch.frontend.recurrent_states import spans_of_rows
from stitch.frontend.tracing import hybrids
from stitch.ir import ops
from tests.generation.builds import build_paged, expected_of, mask_of
from tests.hybrids import OTHERS, SETTINGS, hybrid
from tests.support import DEVICES

UNTIED = {"tie_word_embeddings": False, "use_cache": True, "pad_token_id": 0, "eos_token_id": None}


def test_spans_cover_the_tokens_whatever_their_rows():
    positions = torch.tensor([7, 0, 1, 2, 5])
    spans = spans_of_rows(torch.tensor([2, 0, 0, 0, 3]), positions, 4)
    assert spans[:, :3].tolist() == [[2, 0, 1], [0, 1, 4], [3, 4, 5], [1, 5, 5]]
    assert spans[:3, 3].tolist() == [1, 0, 1]
    assert spans_of_rows(torch.tensor([1, 0, 1, 9, 0]), positions, 2)[:, :3].tolist() == [
        [1, 0, 1],
        [0, 1, 5],
    ]


def test_a_state_that_the_decoder_would_lose_is_refused(monkeypatch):
    model = hybrid("mamba2", **UNTIED)
    assert len(decoder_program(model, 2, 16).module.states) == 2
    monkeypatch.setattr(hybrids, "_NAMES", ["mamba2_chunk_scan"])
    with pytest.raises(ProgramError, match="has a state"):
        decoder_program(model, 2, 16)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", SETTINGS | OTHERS)
def test_greedy_tokens_are_transformers_in_batches_and_from_a_row_used_before(family, device):
    model = hybrid(family, **UNTIED, **{"num_hidden_layers": 3} if family.startswith("mamba") else {}).to(
        device
    )
    # Its latent attention needs the static cache.
    module = build_paged(model, 3, 120, prefill_chunk_size=None if family == "kimi_linear" else 32)
    fast = stitch.CausalLM(module)
    prompts = torch.randint(1, 64, (3, 75), generator=torch.Generator().manual_seed(0)).to(device)
    prompts[1, :73] = prompts[2, :40] = 0
    # A row alone shows what the model means, whatever it does with padding.
    expected = [
        expected_of(model, row[row != 0][None], max_new_tokens=10)[0, -10:].tolist() for row in prompts
    ]
    assert len({token for row in expected for token in row}) > 5
    found = fast.generate(prompts, attention_mask=mask_of(prompts), max_new_tokens=10)
    assert found[:, -10:].tolist() == expected
    # The same prompt again could share a page, and a lookup could guess tokens.
    for settings in ({}, {"prompt_lookup_num_tokens": 3}):
        assert fast.generate(prompts[:1], max_new_tokens=10, **settings)[0, -10:].tolist() == expected[0]
    plan = module.plan
    updates = [plan.graph[name].op for target, name in plan.graph.mutations.items() if "recurrent" in target]
    assert updates and all(isinstance(op, ops.Stateful) for op in updates), "a state is copied"


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["mamba2", "qwen3_5_text"])
def test_a_hybrid_decoder_verifies_and_is_loaded_again(family, device, tmp_path):
    model = hybrid(family, **UNTIED).to(device, torch.bfloat16)
    fast = stitch.compile_causal_lm(model, 2, 48, budget=0, timing=False, profile=False)
    prompt = torch.arange(1, 30, device=device)[None]
    tokens = fast.generate(prompt, max_new_tokens=6)
    with torch.no_grad():
        logits = model(tokens[:, :-1]).logits[0, -6:].float()
    shortfalls = logits.amax(1) - logits.gather(1, tokens[0, -6:, None])[:, 0]
    assert shortfalls.max() < 0.1 * logits.std()
    fast.save(tmp_path / "build")
    assert torch.equal(
        stitch.CausalLM(stitch.load(tmp_path / "build", device=device)).generate(prompt, max_new_tokens=6),
        tokens,
    )
