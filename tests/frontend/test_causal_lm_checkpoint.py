import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import stitch
from stitch.errors import UsageError
from stitch.frontend.causal_lm_checkpoint import load_checkpoint
from tests.decoders import MASK, PROMPTS, tiny, tiny_seq2seq

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = tiny("llama", tie_word_embeddings=True), tmp_path_factory.mktemp("checkpoint")
    model.generation_config.update(max_new_tokens=6, repetition_penalty=1.5)
    model.save_pretrained(folder, max_shard_size="30KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return model, folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "a checkpoint")


def configure(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def last_shard(folder):
    return max(folder.glob("*.safetensors"))


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-9])


def narrow(folder, dtype):
    path = last_shard(folder)
    save_file({key: x.clone().to(dtype) for key, x in load_file(path).items()}, path)


def pickle_only(folder):
    (folder / INDEX).unlink()
    torch.save({}, folder / "pytorch_model.bin")


def with_code(folder):
    (folder / "own.py").write_text("raise SystemExit('It ran.')")
    configure(folder, model_type="own", auto_map={"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"})


def test_shards_ties_and_settings_arrive(saved):
    model, loaded = saved[0], load_checkpoint(saved[1])
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight and not loaded.training
    assert loaded.generation_config.repetition_penalty == 1.5


@pytest.mark.parametrize(
    ("stored", "named", "expected"),
    [
        (torch.bfloat16, "bfloat16", torch.bfloat16),
        (torch.float16, None, torch.float16),
        (torch.float32, "bfloat16", torch.float32),
        (torch.bfloat16, "float32", torch.float32),
    ],
)
def test_the_dtype_is_the_checkpoints_and_rounds_no_weight(tmp_path, stored, named, expected):
    tiny("qwen3").to(stored).save_pretrained(tmp_path)
    configure(tmp_path, dtype=named)
    (tmp_path / "generation_config.json").unlink()
    assert {x.dtype for x in load_checkpoint(tmp_path).parameters()} == {expected}


def test_the_attention_that_a_config_names_is_not_used(folder):
    configure(folder, attn_implementation="flash_attention_2")
    assert load_checkpoint(folder).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "not a checkpoint folder"),
        (lambda x: last_shard(x).unlink(), r"\.safetensors is missing"),
        (lambda x: cut_off(last_shard(x)), "as safetensors"),
        (lambda x: cut_off(x / INDEX), "as an index of shards"),
        (lambda x: (x / INDEX).write_text('{"weight_map": {}}'), "has no weights"),
        (pickle_only, "unpickles nothing"),
        (lambda x: configure(x, quantization_config={"quant_method": "awq"}), "named qweight, and has none"),
        (lambda x: narrow(x, torch.float8_e4m3fn), "has no quantization_config"),
        (lambda x: narrow(x, torch.int8), "has no quantization_config"),
        (lambda x: (x / "adapter_config.json").write_text("{}"), "holds an adapter"),
        (with_code, "code of its own"),
        (lambda x: cut_off(x / "config.json"), r"Cannot load .*/config\.json"),
        (lambda x: configure(x, hidden_size="wide"), r"Cannot load .*/config\.json"),
        (lambda x: cut_off(x / "generation_config.json"), r"Cannot load .*generation_config\.json"),
        (lambda x: configure(x, num_hidden_layers=3), r"Missing: model\.layers\.2"),
        (lambda x: configure(x, num_hidden_layers=1), r"Unexpected: model\.layers\.1"),
        (lambda x: configure(x, tie_word_embeddings=False), r"Missing: lm_head\.weight"),
        (lambda x: configure(x, intermediate_size=64), r"down_proj\.weight is \[32, 48\] and not \[32, 64\]"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_its_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(UsageError, match=message):
        stitch.compile_causal_lm(str(folder), 1, 16, device="cpu")


def test_a_model_is_not_moved_to_another_device():
    with pytest.raises(UsageError, match="The model is on meta, and device is cpu"):
        stitch.compile_causal_lm(tiny("llama").to("meta"), 1, 16, device="cpu")


@pytest.mark.slow
def test_a_folder_builds_and_generates_the_models_tokens(saved, folder, device, tmp_path):
    lm = stitch.compile_causal_lm(folder, 2, 16, device=device, timing=False)
    shutil.rmtree(folder)
    lm.save(tmp_path / "lm")
    expected = saved[0].generate(PROMPTS, attention_mask=MASK)
    for built in (lm, stitch.CausalLM(stitch.load(tmp_path / "lm", device=device))):
        assert built.module.device.type == torch.device(device).type
        assert torch.equal(built.generate(PROMPTS, MASK).cpu(), expected)


@pytest.mark.parametrize("family", ["whisper", "t5"])
def test_an_encoder_decoder_loads_whole(family, tmp_path):
    (model := tiny_seq2seq(family)).save_pretrained(tmp_path)
    assert type(load_checkpoint(tmp_path)) is type(model)
