"""How near batch-1 generation comes to streaming its weights at the GPU's read bandwidth.

    python benchmarks/generation.py [--tokens 256] [--budget 0]

The model is that of programs/llama_1b.py. Time is that of `generate`, less a run with fewer tokens.
"""

import argparse
import statistics
from pathlib import Path

import torch

import stitch
from stitch.frontend.program.load import load_program
from stitch.target.measure import planning_target
from stitch.timing.clock import time_calls
from stitch.workers.gpu_lock import GpuLock

PROMPT, FEWER, REPEATS = 16, 8, 3
DEVICE = torch.device("cuda", 0)


def seconds(lm: stitch.CausalLM, prompt: torch.Tensor, tokens: int) -> float:
    us, _ = time_calls(lambda: lm.generate(prompt, max_new_tokens=tokens, eos_token_id=[]), 1, DEVICE)
    return us / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--budget", type=float, default=0)
    arguments = parser.parse_args()
    model = load_program(Path(__file__).parents[1] / "programs/llama_1b.py").model
    length, budget = PROMPT + arguments.tokens, arguments.budget
    lm = stitch.compile_causal_lm(model, 1, length, budget=budget, timing=budget > 0, profile=False)
    prompt = torch.arange(PROMPT)[None]
    with GpuLock.of(DEVICE).exclusive():
        runs = [
            seconds(lm, prompt, arguments.tokens) - seconds(lm, prompt, FEWER) for _ in range(REPEATS + 1)
        ]
    per_token = statistics.median(runs[1:]) / (arguments.tokens - FEWER)
    rate, bandwidth = sum(x.nbytes for x in model.parameters()) / per_token, planning_target(DEVICE).bandwidth
    print(
        f"{per_token * 1e6:.0f} µs a token: {rate / 1e12:.2f} TB/s, {rate / bandwidth:.0%} of the bandwidth"
    )


if __name__ == "__main__":
    main()
