"""Times `generate` beside transformers, on a model of a published shape with random weights in bfloat16.

    python benchmarks/generation.py [llama-1b|qwen3-0.6b|llama-8b] [--max-batch 1] [--max-length 2048]

A token's time is that of a long call less a short one. Every call has an end token set, and a new prompt, so
that none finds its prefix in the cache. With a `--max-batch` above 1, threads also send requests at once.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import stitch
from stitch.driver.options import DEFAULT_BUDGET
from stitch.target.measure import planning_target
from stitch.workers.gpu_lock import GpuLock

FIELDS = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads",
    "head_dim", "vocab_size", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {
    "llama-1b": ("llama", (16, 2048, 8192, 32, 8, 64, 128256, True)),
    "qwen3-0.6b": ("qwen3", (28, 1024, 3072, 16, 8, 128, 151936, True)),
    "llama-8b": ("llama", (32, 4096, 14336, 32, 8, 128, 128256, False)),
}
SHORT_PROMPT, LONG_PROMPT, FEW = 16, 512, 8
REQUESTS, THREADS = 64, 16
END = 2
DEVICE = torch.device("cuda", 0)


def random_model(name: str) -> Any:
    family, sizes = SHAPES[name]
    settings = dict(zip(FIELDS, sizes, strict=True)) | {"max_position_embeddings": 32768, "eos_token_id": END}
    torch.manual_seed(0)
    with DEVICE:
        config = transformers.AutoConfig.for_model(family, **settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def new_prompt(length: int) -> Tensor:
    return torch.randint(END + 1, 100_000, (1, length), device=DEVICE)


def microseconds(call: Callable[[Tensor], object], length: int, repeats: int) -> float:
    """The median wall time of a call on a new prompt, after two to warm up."""
    times = []
    for _ in range(repeats + 2):
        prompt = new_prompt(length)
        torch.cuda.synchronize()
        began = time.perf_counter()
        call(prompt)
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:]) * 1e6


def token_time(generate: Callable[..., Tensor], tokens: int, **settings: Any) -> float:
    def call_time(count: int) -> float:
        def call(prompt: Tensor) -> None:
            # A random model seldom ends, but a run that does must not count.
            while generate(prompt, max_new_tokens=count, **settings).shape[1] < SHORT_PROMPT + count:
                prompt = new_prompt(SHORT_PROMPT)

        return microseconds(call, SHORT_PROMPT, 3)

    many, few = call_time(tokens), call_time(FEW)
    return (many - few) / (tokens - FEW)


@torch.no_grad()
def eager_first_token(model: Any) -> float:
    """The prefill alone, as a CUDA graph."""
    prompt, graph = new_prompt(LONG_PROMPT), torch.cuda.CUDAGraph()
    model(prompt, logits_to_keep=1)
    with torch.cuda.graph(graph):
        model(prompt, logits_to_keep=1).logits.argmax(2)
    return microseconds(lambda _: graph.replay(), LONG_PROMPT, 9)


class FirstToken:
    """A streamer that notes how long the first new token took."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.seconds = self.times[2] - self.times[0]


@torch.no_grad()
def serve(lm: stitch.CausalLM, model: Any) -> None:
    """Requests of mixed lengths from many threads. Each is then compared with what it gets alone."""

    def batched(prompt: Tensor, **settings: Any) -> Tensor:
        return lm.generate(prompt + torch.arange(lm.max_batch, device=DEVICE)[:, None], **settings)

    print(f"a step of {lm.max_batch} rows: {token_time(batched, 5 * FEW):.0f} µs")
    lengths = torch.randint(16, min(1024, lm.max_length - 128), (REQUESTS,)).tolist()
    calls = list(zip(map(new_prompt, lengths), torch.randint(16, 128, (REQUESTS,)).tolist(), strict=True))

    def request(call: tuple[Tensor, int]) -> tuple[Tensor, float]:
        streamer = FirstToken()
        return lm.generate(call[0], max_new_tokens=call[1], streamer=streamer), streamer.seconds

    began = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        results, waits = zip(*pool.map(request, calls), strict=True)
    rate = (sum(x.shape[1] for x in results) - sum(lengths)) / (time.perf_counter() - began)
    print(
        f"{REQUESTS} requests from {THREADS} threads: {rate:.0f} new tokens a second; first token after "
        f"{statistics.median(waits) * 1e3:.1f} ms, at worst {max(waits) * 1e3:.1f}"
    )
    lm.module.reset()
    gaps = []
    for call, together in zip(calls, results, strict=True):
        pairs = enumerate(zip(together[0].tolist(), request(call)[0][0].tolist(), strict=False))
        if parting := next(((at, a, b) for at, (a, b) in pairs if a != b), None):
            logits = model(together[:, : parting[0]], logits_to_keep=1).logits[0, 0].float()
            gaps.append(float((logits[parting[1]] - logits[parting[2]]).abs() / logits.std()))
    print(
        f"{len(gaps)} part from their tokens alone, where transformers' two logits differ by at most "
        f"{max(gaps, default=0):.3f} of their standard deviation"
    )


def measure(lm: stitch.CausalLM, model: Any, tokens: int) -> None:
    greedy = token_time(lm.generate, tokens)
    share = (
        sum(x.weight.nbytes for x in model.modules() if isinstance(x, torch.nn.Linear))
        / (greedy * 1e-6)
        / planning_target(DEVICE).bandwidth
    )
    print(
        f"greedy: {greedy:.0f} µs a token, {1e6 / greedy:.0f} a second, {share:.0%} of the bandwidth in bf16"
    )
    for top_k in (50, 0):
        sampled = token_time(lm.generate, tokens, do_sample=True, temperature=0.8, top_p=0.9, top_k=top_k)
        print(f"top-p with top_k={top_k}: {sampled:.0f} µs a token, {1e6 / sampled:.0f} a second")
    first = microseconds(lambda prompt: lm.generate(prompt, max_new_tokens=1), LONG_PROMPT, 9)
    eager = eager_first_token(model)
    print(
        f"first token after {LONG_PROMPT}: {first:.0f} µs; eager in a graph {eager:.0f}, {eager / first:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", nargs="?", choices=SHAPES, default="llama-1b")
    parser.add_argument("--max-batch", type=int, default=1)
    parser.add_argument("--max-length", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--budget", type=float, default=DEFAULT_BUDGET)
    parser.add_argument("--quantize")
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out transformers' compiled static cache"
    )
    arguments = parser.parse_args()
    model, budget = random_model(arguments.shape), arguments.budget
    options = {"quantize": arguments.quantize} if arguments.quantize else {}
    lm = stitch.compile_causal_lm(
        model,
        arguments.max_batch,
        arguments.max_length,
        budget=budget,
        timing=budget > 0,
        profile=False,
        **options,
    )
    peer = partial(model.generate, cache_implementation="static")
    if not arguments.no_peers:
        # It compiles here, and not under the lock. The shorter calls then use the same cache.
        peer(new_prompt(SHORT_PROMPT), max_new_tokens=arguments.tokens)
    with GpuLock.of(DEVICE).exclusive():
        measure(lm, model, arguments.tokens)
        if lm.max_batch > 1:
            serve(lm, model)
        if not arguments.no_peers:
            us = token_time(peer, arguments.tokens)
            print(f"transformers with a compiled static cache: {us:.0f} µs a token, {1e6 / us:.0f} a second")


if __name__ == "__main__":
    main()
