"""The model `from-scratch`: a tiny Llama with random weights, whose tokens are the phrases of some tasks."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from stitch.rubrics.tasks import Task

_END, _UNKNOWN = "<end>", "<unknown>"
_BETWEEN_PHRASES = r", |: |\n"
# A phrase that fewer steps have, such as an exact size, could only be learnt by heart.
_FEWEST_STEPS = 4
# Under 1, it favours the prompt's tokens and keeps their order. So a server gives the likeliest option
# that is listed, though it knows nothing of options.
_REPETITION_PENALTY = 0.01
_SETTINGS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "initializer_range": 0.1,
}


def blank_policy(tasks: Sequence[Task], seed: int) -> tuple[Any, Any]:
    """The model and its tokenizer. A strategy is one token, so a reply is one choice."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    splitter = pre_tokenizers.Split(Regex(_BETWEEN_PHRASES), "removed")
    by_step: dict[object, set[str]] = {}
    for task in tasks:
        texts = (message["content"] for message in task.prompt)
        phrases = by_step.setdefault((task.program, task.step, str(task.sizes)), set())
        phrases.update(phrase for text in texts for phrase, _ in splitter.pre_tokenize_str(text))
    counts = Counter(phrase for phrases in by_step.values() for phrase in phrases)
    replies = {name for task in tasks if task.table for name in task.table.us}
    known = [_END, _UNKNOWN, *sorted(replies | {x for x, count in counts.items() if count >= _FEWEST_STEPS})]
    words = Tokenizer(models.WordLevel({phrase: number for number, phrase in enumerate(known)}, _UNKNOWN))
    words.pre_tokenizer = splitter
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=_END, pad_token=_END, unk_token=_UNKNOWN, padding_side="left"
    )
    tokenizer.chat_template = f"{{% for message in messages %}}{{{{ message.content }}}}{_END}{{% endfor %}}"
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(known), eos_token_id=0, bos_token_id=0, tie_word_embeddings=True, **_SETTINGS
    )
    model = LlamaForCausalLM(config)
    model.generation_config.repetition_penalty = _REPETITION_PENALTY
    # Attention then starts out even, so that every phrase has a gradient.
    for layer in model.model.layers:
        for linear in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.mlp.down_proj):
            linear.weight.data *= 0.1
    return model, tokenizer
