import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.export import Dim

import stitch
from stitch.errors import UsageError
from stitch.frontend.causal_lm import CachedDecoder
from stitch.runtime.generation_settings import decode_config, encode_config
from tests.decoders import MASK, PROMPTS, tiny
from tests.support import DEVICES, build_module


@pytest.fixture(scope="module", params=DEVICES)
def built(request):
    model = tiny("mistral", num_hidden_layers=1, sliding_window=6).to(request.param)
    zeros = torch.zeros(3, dtype=torch.int64, device=request.param)
    example, length = (zeros[:, None] + 1, zeros.new_tensor([8]), zeros), Dim("length", min=1, max=16)
    decoder = CachedDecoder(model, 3, 16).eval()
    return model, build_module(decoder, example, ({1: length}, None, None), device=request.param)


@pytest.fixture
def model(built):
    return copy.deepcopy(built[0])


@pytest.fixture
def lm(built, model):
    lm = stitch.CausalLM(built[1])
    lm.generation_config = model.generation_config
    return lm


class Recorder(list):
    put = list.append

    def end(self):
        self.append("end")


class EndsWithOdd(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 2 == 1


def expected_of(model, prompts=PROMPTS, **settings):
    prompts = prompts.to(model.device)
    return model.generate(prompts, attention_mask=(prompts != 0).long(), **settings)


def test_generation_follows_transformers(model, lm):
    expected = expected_of(model, max_new_tokens=11)
    assert torch.equal(lm.generate(PROMPTS, MASK, max_new_tokens=11), expected)
    assert torch.equal(lm.generate(input_ids=PROMPTS, max_length=16), expected), "pad tokens give the mask"

    stop = {"eos_token_id": int(expected[0, 7]), "max_new_tokens": 9}
    streamed = Recorder()
    found = lm.generate(PROMPTS, MASK, streamer=streamed, **stop)
    assert torch.equal(found, expected_of(model, **stop))
    assert torch.equal(torch.column_stack(streamed[:-1]), found.cpu()) and streamed[-1] == "end"

    ending = stitch.CausalLM(lm.module, eos_token_id=stop["eos_token_id"])
    assert torch.equal(ending.generate(PROMPTS[:1], max_new_tokens=9), expected[:1, :8])
    assert torch.equal(ending.generate(PROMPTS[:1], max_new_tokens=11, eos_token_id=[]), expected[:1])


def test_the_projection_itself_writes_the_cache(lm):
    plan = lm.module.plan
    (update,) = [step for step in plan.steps if set(step.writes) & set(plan.graph.mutations.values())]
    assert plan.heavy_op(update).op.kind == "matmul"


def test_the_generation_config_gives_the_defaults(model, lm):
    plain = expected_of(model, max_new_tokens=6)
    first, second = plain[:, 5].tolist()
    for settings in (
        {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
        {"eos_token_id": [first, second], "min_new_tokens": 2},
        {"sequence_bias": {(61, 8): 50.0}, "bad_words_ids": [[first]], "forced_eos_token_id": 2},
        {"do_sample": True, "temperature": 4.0, "top_p": 0.9, "min_p": 0.01},
    ):
        model.generation_config = transformers.GenerationConfig(max_new_tokens=6, pad_token_id=0, **settings)
        lm.generation_config = decode_config(encode_config(model.generation_config))
        torch.manual_seed(1)
        expected = expected_of(model)
        torch.manual_seed(1)
        assert torch.equal(lm.generate(PROMPTS, MASK), expected) and not torch.equal(expected, plain)
    assert torch.equal(lm.generate(PROMPTS, MASK, do_sample=False), plain)
    assert torch.equal(lm.generate(PROMPTS, transformers.GenerationConfig(do_sample=False)), plain)


def test_the_callers_processors_criteria_and_outputs(model, lm):
    settings = {
        "max_new_tokens": 6,
        "logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(0.5)],
        "prefix_allowed_tokens_fn": lambda row, tokens: [2, 4, 6] if len(tokens) < 7 + row else [7, 9],
        "stopping_criteria": [EndsWithOdd()],
        "return_dict_in_generate": True,
        "output_scores": True,
        "output_logits": True,
    }
    found, expected = lm.generate(PROMPTS, MASK, **settings), expected_of(model, **settings)
    assert torch.equal(found.sequences, expected.sequences) and found.sequences.shape == (2, 9)
    torch.testing.assert_close(
        (found.scores, found.logits), (expected.scores, expected.logits), atol=1e-3, rtol=1e-3
    )


def test_a_generator_makes_the_draws(model, lm):
    settings = {"do_sample": True, "temperature": 5.0, "num_return_sequences": 3, "max_new_tokens": 3}
    torch.manual_seed(7)
    expected = expected_of(model, PROMPTS[:1], **settings)
    generator = torch.Generator(model.device).manual_seed(7)
    assert torch.equal(lm.generate(PROMPTS[:1], generator=generator, **settings), expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"max_new_tokens": 12}, "max_length 16"),
        ({"max_new_tokens": None}, "20 new ones"),
        ({"attention_mask": MASK.flip(1)}, "left"),
        ({"inputs": PROMPTS.repeat(2, 1)}, "max_batch is 3"),
        ({"inputs": PROMPTS + 90}, "outside the vocabulary"),
        ({"inputs": PROMPTS.tolist()}, "is a list"),
        ({"eos_token_id": 3, "pad_token_id": 96}, "Token 96"),
        ({"do_sample": True, "temperature": 0.0}, "temperature"),
        ({"stop_strings": "."}, "tokenizer"),
        ({"num_beams": 2}, "num_beams=2"),
        ({"generation_config": transformers.GenerationConfig(guidance_scale=2.0)}, "guidance_scale"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"position_ids": MASK}, "position_ids"),
        ({"assistant_model": object()}, "assistant_model"),
        ({"do_smaple": False}, "do_smaple"),
    ],
)
def test_what_cannot_run_is_refused_by_name_before_anything_is_streamed(lm, arguments, cause):
    streamed = Recorder()
    with pytest.raises(UsageError, match=cause):
        lm.generate(**{"inputs": PROMPTS, "max_new_tokens": 1, **arguments}, streamer=streamed)
    assert not streamed


def test_threads_streams_and_wrappers_share_one_module(model, lm):
    prompts = [torch.arange(1, 3 + number)[None] * (number + 2) for number in range(6)]
    wrappers = [lm, stitch.CausalLM(lm.module)]

    def generate(number):
        on_gpu = model.device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            return wrappers[number % 2].generate(prompts[number], max_new_tokens=6).tolist()

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(generate, range(6)))
    assert found == [expected_of(model, prompt, max_new_tokens=6).tolist() for prompt in prompts]


def test_a_callback_may_generate_or_raise(model, lm):
    def generate_inside(input_ids, scores):
        lm.generate(PROMPTS[:1] + 1, max_new_tokens=1)
        return scores

    with pytest.raises(ZeroDivisionError), ThreadPoolExecutor(1) as pool:
        pool.submit(lm.generate, PROMPTS, max_new_tokens=2, logits_processor=[lambda a, b: 1 / 0]).result()
    found = lm.generate(PROMPTS, MASK, max_new_tokens=4, logits_processor=[generate_inside])
    assert torch.equal(found, expected_of(model, max_new_tokens=4))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_verified_model_keeps_its_windows_and_settings_when_saved(device, tmp_path):
    layers = ["sliding_attention", "full_attention"]
    model = tiny("gemma3_text", sliding_window=4, layer_types=layers, tie_word_embeddings=False).to(device)
    model.generation_config.update(max_new_tokens=11, repetition_penalty=1.5)
    model.generation_config.eos_token_id = int(expected_of(model)[0, 11])
    stitch.compile_causal_lm(model, max_batch=2, max_length=16, budget=0).module.save(tmp_path / "lm")
    lm = stitch.CausalLM(stitch.load(tmp_path / "lm", device=device).fork())
    assert torch.equal(lm.generate(PROMPTS, MASK), expected_of(model))

    lm.generation_config.max_new_tokens = 2
    lm.save(tmp_path / "lm")
    assert stitch.CausalLM(stitch.load(tmp_path / "lm", device=device)).generate(PROMPTS).shape == (2, 7)

    (tmp_path / "lm" / "generation_config.json").unlink()
    with pytest.raises(UsageError, match=r"generation_config\.json is missing"):
        stitch.CausalLM(stitch.load(tmp_path / "lm", device=device))
