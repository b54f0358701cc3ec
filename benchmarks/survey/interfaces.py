"""Times one of the survey's models, untuned, through each interface that users call. It needs a GPU.

python benchmarks/survey/interfaces.py NAME
"""

import argparse
import tempfile
from functools import partial

import torch
from library_models import HELD_OUT, TUNING

import stitch
from stitch.timing.rounds import median_times, on_one_stream
from stitch.workers.gpu_lock import GpuLock

CALLS, ROUNDS = 20, 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=TUNING | HELD_OUT)
    case = (TUNING | HELD_OUT)[parser.parse_args().name]
    torch.set_grad_enabled(False)
    with torch.device("cuda"):
        model, inputs = case.model().eval(), case.inputs(case.dtype)
    options = {"budget": 0, "timing": False}
    compiled = stitch.compile(model, (), inputs, case.dynamic_shapes(), **options)
    with tempfile.TemporaryDirectory() as scratch:
        compiled.save(f"{scratch}/build")
        loaded = stitch.load(f"{scratch}/build")
    sides = {
        "stitch.compile": compiled,
        "stitch.load": loaded,
        "the back end": torch.compile(model, backend="stitch", options=options),
        "the back end, frozen": torch.compile(model, backend="stitch", options=options | {"freezing": True}),
        "eager": model,
    }
    calls = [partial(side, **inputs) for side in sides.values()]
    for call in calls:
        call()
    with GpuLock.of(torch.device("cuda", 0)).exclusive():
        times = median_times(on_one_stream(calls), [CALLS] * len(calls), ROUNDS, warm_up=1)
    for name, us in zip(sides, times, strict=True):
        print(f"{name}: {us:.0f} µs")


if __name__ == "__main__":
    main()
