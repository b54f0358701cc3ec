import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers

import stitch
from stitch.errors import UsageError
from stitch.runtime.generation.request import decode_config, encode_config
from tests.decoders import MASK, PROMPTS, tiny
from tests.generation.builds import Recorder, expected_of, shared_build
from tests.support import DEVICES


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=["paged", "static"])
def built(request, device):
    return shared_build(request.param, device)


@pytest.fixture
def model(built):
    return copy.deepcopy(built[0])


@pytest.fixture
def lm(built, model):
    lm = stitch.CausalLM(built[1])
    lm.generation_config = model.generation_config
    return lm


class EndsWithOdd(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 2 == 1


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
        {"repetition_penalty": 0.2},
        {"eos_token_id": first, "min_length": 8, "repetition_penalty": 1.5},
    ):
        model.generation_config = transformers.GenerationConfig(max_new_tokens=6, pad_token_id=0, **settings)
        lm.generation_config = decode_config(encode_config(model.generation_config))
        expected = expected_of(model)
        assert torch.equal(lm.generate(PROMPTS, MASK), expected) and not torch.equal(expected, plain)
    lm.generation_config = transformers.GenerationConfig(
        max_new_tokens=6, pad_token_id=0, do_sample=True, temperature=9.0
    )
    assert not torch.equal(lm.generate(PROMPTS, MASK), plain)
    assert torch.equal(lm.generate(PROMPTS, MASK, do_sample=False), plain)
    assert torch.equal(lm.generate(PROMPTS, transformers.GenerationConfig(do_sample=False)), plain)


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize(
    "settings", [{}, {"min_new_tokens": 3}, {"min_length": 7}, {"max_length": 6}], ids=str
)
def test_settings_that_come_again_fit_each_calls_own_prompt(model, lm, settings):
    for prompts, count in ((PROMPTS[:1], 5), (PROMPTS[:1, 3:], 9), (PROMPTS[1:], 4), (PROMPTS[:1, 1:], 2)):
        for end in (list(range(1, 80)), 1):
            model.generation_config.eos_token_id = end
            found = lm.generate(prompts, max_new_tokens=count, **settings)
            assert torch.equal(found, expected_of(model, prompts, max_new_tokens=count, **settings))


def test_the_penalty_counts_padding_as_transformers_does(model, lm):
    prompts = PROMPTS.to(model.device)
    pad = int(expected_of(model, max_new_tokens=1)[1, -1])
    prompts, settings = (
        prompts.masked_fill(prompts == 0, pad),
        {"max_new_tokens": 2, "repetition_penalty": 9.0},
    )
    expected = model.generate(prompts, attention_mask=MASK.to(model.device), **settings)
    assert torch.equal(lm.generate(prompts, MASK, **settings), expected)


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


def test_a_seed_gives_the_same_tokens_whoever_chooses_them(model, lm):
    settings = {"do_sample": True, "temperature": 5.0, "top_p": 0.9, "min_p": 0.01, "max_new_tokens": 8}

    def drawn(seed, **more):
        generator = torch.Generator(model.device).manual_seed(seed)
        return lm.generate(PROMPTS[1:], num_return_sequences=3, generator=generator, **settings, **more)

    found = drawn(7)
    assert len(found.unique(dim=0)) == 3 and not torch.equal(drawn(8), found)
    assert torch.equal(drawn(7, return_dict_in_generate=True, output_scores=True).sequences, found)
    assert torch.equal(drawn(7, streamer=Recorder()), found)
    assert torch.equal(drawn(7, prompt_lookup_num_tokens=4), found)
    torch.manual_seed(7)
    assert torch.equal(lm.generate(PROMPTS[1:], num_return_sequences=3, **settings), found)


@pytest.mark.parametrize("ends", [None, 95])
def test_criteria_stop_rows_that_the_device_samples(model, lm, ends):
    settings = {"max_new_tokens": 10, "stopping_criteria": [EndsWithOdd()], "eos_token_id": ends}
    prompts = torch.cat([PROMPTS, PROMPTS[:1] + 3])
    assert torch.equal(lm.generate(prompts, **settings), expected_of(model, prompts, **settings))


def test_stop_strings(model, lm):
    words = {f"w{number}.": number for number in range(1, 96)} | {"abcdef": 0}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="abcdef"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=plain)
    stop = f"w{int(expected_of(model, max_new_tokens=3)[0, -1])}."
    settings = {"max_new_tokens": 9, "stop_strings": [stop], "tokenizer": tokenizer}
    found = lm.generate(PROMPTS[:1], **settings)
    assert torch.equal(found, expected_of(model, PROMPTS[:1], **settings)) and found.shape[1] <= 8


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"max_new_tokens": 196}, "do not fit in max_length"),
        ({"max_new_tokens": None, "inputs": PROMPTS[:1].repeat(1, 37)}, "20 new ones"),
        ({"attention_mask": MASK.flip(1)}, "left"),
        ({"inputs": PROMPTS.repeat(2, 1)}, "max_batch is 3"),
        ({"inputs": PROMPTS + 90}, "outside the vocabulary"),
        ({"inputs": PROMPTS.tolist()}, "is a list"),
        ({"eos_token_id": 3, "pad_token_id": 96}, "Token 96"),
        ({"do_sample": True, "temperature": 0.0}, "temperature"),
        ({"stop_strings": "."}, "tokenizer"),
        ({"num_beams": 2}, "num_beams=2"),
        ({"generation_config": transformers.GenerationConfig(guidance_scale=2.0)}, "guidance_scale"),
        ({"cache_implementation": "quantized"}, "quantized"),
        ({"prompt_lookup_num_tokens": -1}, "prompt_lookup_num_tokens"),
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
def test_a_verified_model_keeps_its_windows_and_settings_when_saved(device, tmp_path):
    layers = ["sliding_attention", "full_attention"]
    model = tiny("gemma3_text", sliding_window=4, layer_types=layers, tie_word_embeddings=False).to(device)
    model.generation_config.update(max_new_tokens=11, repetition_penalty=1.5)
    model.generation_config.eos_token_id = int(expected_of(model)[0, 11])
    stitch.compile_causal_lm(model, max_batch=2, max_length=16, budget=0).module.save(tmp_path / "lm")
    lm = stitch.CausalLM(stitch.load(tmp_path / "lm", device=device).fork())
    assert torch.equal(lm.generate(PROMPTS, MASK), expected_of(model))

    assert lm.is_paged and lm.module.report["verdict"] == "pass"
    lm.generation_config.max_new_tokens = 2
    lm.save(tmp_path / "lm")
    assert stitch.CausalLM(stitch.load(tmp_path / "lm", device=device)).generate(PROMPTS).shape == (2, 7)

    (tmp_path / "lm" / "generation_config.json").unlink()
    with pytest.raises(UsageError, match=r"generation_config\.json is missing"):
        stitch.CausalLM(stitch.load(tmp_path / "lm", device=device))
