"""How near batch-1 generation comes to streaming its weights at the GPU's read bandwidth.

    python benchmarks/generation.py [--tokens 256] [--budget 0]

The model is that of programs/llama_1b.py. Time is that of `generate`, less a run with fewer tokens.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch

import stitch
from stitch.frontend.program.load import load_program
from stitch.target.measure import planning_target
from stitch.workers.gpu_lock import GpuLock

PROMPT, FEWER, REPEATS = 16, 8, 3


def seconds(lm: stitch.CausalLM, prompt: torch.Tensor, tokens: int) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    lm.generate(prompt, max_new_tokens=tokens, eos_token_id=[])
    torch.cuda.synchronize()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--budget", type=float, default=0)
    arguments = parser.parse_args()
    model, device = (
        load_program(Path(__file__).parents[1] / "programs/llama_1b.py").model,
        torch.device("cuda", 0),
    )
    length, budget = PROMPT + arguments.tokens, arguments.budget
    lm = stitch.compile_causal_lm(model, 1, length, budget=budget, timing=budget > 0, profile=False)
    prompt = torch.arange(PROMPT)[None]
    with GpuLock.of(device).exclusive():
        runs = [
            seconds(lm, prompt, arguments.tokens) - seconds(lm, prompt, FEWER) for _ in range(REPEATS + 1)
        ]
    a_token = statistics.median(runs[1:]) / (arguments.tokens - FEWER)
    rate, bandwidth = sum(x.nbytes for x in model.parameters()) / a_token, planning_target(device).bandwidth
    print(f"{a_token * 1e6:.0f} µs a token: {rate / 1e12:.2f} TB/s, {rate / bandwidth:.0%} of the bandwidth")


if __name__ == "__main__":
    main()
