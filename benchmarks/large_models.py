"""The time and the GPU memory that `compile_causal_lm` takes, from a cold cache, with random bf16 weights.

    python benchmarks/large_models.py llama-3.1-8b [--source cpu|folder|gpu] [--budget SECONDS]

Memory is the whole GPU's, sampled every 20 ms, so nothing else may use it. Making the model is not timed.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from generation import token_time

import stitch

# The family, layers, width, heads, KV heads, the MLP's width, the vocabulary, and whether the head is tied.
SHAPES = {
    "qwen3-0.6b": ("qwen3", 28, 1024, 16, 8, 3072, 151936, True),
    "llama-3.2-1b": ("llama", 16, 2048, 32, 8, 8192, 128256, True),
    "llama-3.2-3b": ("llama", 28, 3072, 24, 8, 8192, 128256, True),
    "llama-3.1-8b": ("llama", 32, 4096, 32, 8, 14336, 128256, False),
    "qwen3-32b": ("qwen3", 64, 5120, 64, 8, 25600, 151936, False),
    "qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 32, 4, 768, 151936, False),
}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
PROMPT, TOKENS = 16, 64


def random_model(shape: str, device: str, layers: int | None = None) -> Any:
    """Each matrix is another window of one draw, since a CPU takes minutes to draw billions of values."""
    family, depth, width, heads, kv_heads, hidden, vocabulary, tied = SHAPES[shape]
    mixture = EXPERTS | {"moe_intermediate_size": hidden} if family == "qwen3_moe" else {}
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers or depth, hidden_size=width, num_attention_heads=heads,
        num_key_value_heads=kv_heads, head_dim=128 if "qwen3" in family else width // heads,
        intermediate_size=hidden, vocab_size=vocabulary, tie_word_embeddings=tied,
        max_position_embeddings=32768, **mixture,
    )  # fmt: skip
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device).tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    step, weights = 4099, list(model.parameters())
    largest = max(weight.numel() for weight in weights)
    draw = torch.empty(largest + step * len(weights), dtype=torch.bfloat16, device="cuda")
    draw = draw.normal_(0, 0.02).to(device)
    for number, weight in enumerate(weights):
        values = draw[number * step :][: weight.numel()].view(weight.shape)
        weight.detach().copy_(values if weight.ndim > 1 else 1 + values)
    del draw, values
    torch.cuda.empty_cache()
    return model.eval()


@contextmanager
def watching_memory() -> Iterator[list[tuple[int, float]]]:
    """Samples of the bytes in use on the GPU, by all processes, each with its time."""
    samples: list[tuple[int, float]] = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            free, total = torch.cuda.mem_get_info()
            samples.append((total - free, time.monotonic()))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument(
        "--source", choices=("cpu", "folder", "gpu"), default="cpu", help="where the model is"
    )
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    parser.add_argument("--max-batch", type=int, default=1)
    parser.add_argument("--max-length", type=int, default=4096)
    parser.add_argument("--budget", type=float, default=0, help="seconds of tuning; with 0, nothing is timed")
    arguments = parser.parse_args()
    model = random_model(arguments.shape, "cuda" if arguments.source == "gpu" else "cpu", arguments.layers)
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["STITCH_CACHE"] = f"{scratch}/cache"
        if arguments.source == "folder":
            model.save_pretrained(f"{scratch}/checkpoint", max_shard_size="5GB")
            model = f"{scratch}/checkpoint"
        with watching_memory() as samples:
            started = time.monotonic()
            lm = stitch.compile_causal_lm(
                model, arguments.max_batch, arguments.max_length, device="cuda", budget=arguments.budget,
                timing=arguments.budget > 0, verbose=True,
            )  # fmt: skip
            seconds = time.monotonic() - started
    stages = {name: x for name, x in lm.module.report["seconds"].items() if x >= 0.5 and name != "total"}
    stages["before and after"] = seconds - lm.module.report["seconds"]["total"]
    peak, when = max(samples)
    print(
        f"{arguments.shape} from the {arguments.source}, {weight_bytes / 1e9:.1f} GB of weights: "
        f"{seconds:.0f} s, and {peak / 1e9:.1f} GB at the peak, after {when - started:.0f} s"
    )
    print(", ".join(f"{name} {x:.1f} s" for name, x in stages.items()))
    for _ in range(2):
        started = time.monotonic()
        lm.generate(torch.arange(PROMPT)[None], max_new_tokens=TOKENS, eos_token_id=[]).cpu()
    print(f"It generates {TOKENS / (time.monotonic() - started):.0f} tokens a second.")
    us = token_time(partial(lm.generate, eos_token_id=[]), 2 * TOKENS)
    print(f"Without the prompt, a token takes {us:.0f} µs, which is {1e6 / us:.0f} a second.")


if __name__ == "__main__":
    main()
