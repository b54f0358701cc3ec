import functools

import pytest
import torch
import transformers

import stitch
from stitch.errors import UsageError
from stitch.frontend.seq2seq import seq2seq_programs
from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.planning.planner import make_plan
from stitch.runtime.extension import Extension
from stitch.target.spec import Target
from tests.decoders import tiny_seq2seq
from tests.generation.builds import Recorder
from tests.support import DEVICES, capture_module

pytestmark = pytest.mark.slow

SOURCES = torch.tensor([[5, 9, 17, 3, 40, 2], [7, 61, 2, 0, 0, 0]])
TEXT = {"input_ids": SOURCES, "attention_mask": (SOURCES != 0).long()}
SPECIAL = {
    "lang_to_id": {"<|en|>": 80, "<|de|>": 81}, "task_to_id": {"transcribe": 82, "translate": 83},
    "is_multilingual": True, "no_timestamps_token_id": 85, "prev_sot_token_id": 79, "max_length": 24,
}  # fmt: skip


@functools.cache
def compiled(family, device):
    model = tiny_seq2seq(family, tie_word_embeddings=False).to(device)
    if family == "whisper":
        vars(model.generation_config).update(SPECIAL, _from_model_config=False)
    return model, stitch.compile_causal_lm(model, 4, 24, budget=0, timing=False)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def full_float32():
    """By default, convolutions may round to TF32. That is enough to tip a near tie among Whisper's tokens."""
    with using_precision(Precision()):
        yield


def audio(frames=24):
    return torch.randn(2, 8, frames, generator=torch.Generator().manual_seed(0))


def assert_same(model, lm, **arguments):
    on_device = {k: v.to(model.device) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}
    torch.manual_seed(0)
    expected = model.generate(**on_device)
    torch.manual_seed(0)
    assert torch.equal(lm.generate(**arguments), expected)
    return expected


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_text_follows_transformers_one_token_a_step(family, device, monkeypatch):
    model, lm = compiled(family, device)
    lengths, run = [], Extension.run
    monkeypatch.setattr(Extension, "run", lambda self, x: lengths.append(x[0].shape[1]) or run(self, x))
    assert len(assert_same(model, lm, **TEXT, max_new_tokens=20, no_repeat_ngram_size=2).unique()) > 5
    assert_same(model, lm, **TEXT, max_new_tokens=12, num_beams=2)
    assert_same(model, lm, **TEXT, max_new_tokens=12, do_sample=True, num_return_sequences=2)
    assert [length for length in lengths if length > 1] == [6, 6, 6]
    assert_same(model, lm, input_ids=SOURCES[:1], decoder_input_ids=SOURCES[:1, :3], max_new_tokens=4)

    streamed = Recorder()
    found = lm.generate(SOURCES[:1], max_new_tokens=5, streamer=streamed)
    assert torch.equal(torch.column_stack(streamed[:-1]), found.cpu())


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_the_layers_share_one_source_for_cross_attention(family):
    model = tiny_seq2seq(family)
    _, decoder = seq2seq_programs(model, model, 4, 24, None)
    plan = make_plan(capture_module(*decoder).graph, Target())
    attending = [step for step in plan.steps if any(name.startswith("encoded") for name in step.reads)]
    assert len(attending) == 2 and len({step.source for step in attending}) == 1


def test_whisper_has_its_own_generate(device):
    model, lm = compiled("whisper", device)
    assert len(assert_same(model, lm, input_features=audio()).unique()) > 3
    assert_same(model, lm, input_features=audio(), language="de", task="translate", num_beams=2)
    assert_same(
        model,
        lm,
        input_features=audio(),
        language="en",
        prompt_ids=torch.tensor([79, 7, 8]),
        max_new_tokens=9,
    )
    long_form = {"input_features": audio(70), "attention_mask": torch.ones(2, 70), "return_timestamps": True}
    assert_same(model, lm, **long_form)
    assert_same(model, lm, **long_form, no_speech_threshold=0.5, logprob_threshold=-9.0, temperature=0.0)


def test_one_folder_holds_both_halves_and_one_copy_of_the_weights(device, tmp_path):
    model, lm = compiled("t5", device)
    lm.save(tmp_path / "lm")
    assert (tmp_path / "lm/encoder/weights.safetensors").stat().st_size < 1000
    loaded = stitch.CausalLM(stitch.load(tmp_path / "lm", device=device))
    before = assert_same(model, loaded, **TEXT, max_new_tokens=9)

    other = tiny_seq2seq("t5", tie_word_embeddings=False).to(device)
    other.encoder.block[0].layer[1].DenseReluDense.wo.weight.data.neg_()
    loaded.module.load_state_dict({f"model.{key}": value for key, value in other.state_dict().items()})
    assert not torch.equal(assert_same(other, loaded, **TEXT, max_new_tokens=9), before)

    (tmp_path / "lm/encoder/libmodel.so").write_bytes(b"")
    with pytest.raises(UsageError, match=r"encoder/libmodel\.so is missing, damaged"):
        stitch.CausalLM(stitch.load(tmp_path / "lm", device=device))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"max_new_tokens": 24}, "max_length 24"),
        ({"num_beams": 3}, "max_batch is 4"),
        ({"input_ids": SOURCES.repeat(1, 5), "attention_mask": None}, "24"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"encoder_outputs": (SOURCES,)}, "encoder_outputs"),
        ({"generator": torch.Generator()}, "generator"),
        (
            {"decoder_input_ids": SOURCES[:, :2], "decoder_attention_mask": torch.tensor([[1, 1], [0, 1]])},
            "padding",
        ),
        ({"do_smaple": True}, "do_smaple"),
    ],
)
def test_what_cannot_run_is_refused_before_any_launch(arguments, cause, monkeypatch):
    _, lm = compiled("t5", "cpu")
    monkeypatch.setattr(Extension, "run", None)
    with pytest.raises(UsageError, match=cause):
        lm.generate(**TEXT | {"max_new_tokens": 3} | arguments)


def test_a_model_with_a_generate_of_its_own_is_refused():
    class Own(transformers.T5ForConditionalGeneration):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)[:, 1:]

    with pytest.raises(UsageError, match="transformers' own"):
        stitch.compile_causal_lm(Own(tiny_seq2seq("t5").config).eval(), 1, 8)
