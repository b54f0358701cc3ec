"""How long builds take on a GPU, each from a cold cache.

    python benchmarks/build_time.py [untuned] [default] [depth]

`untuned` and `default` time `stitch build programs/llama_block.py` from the start of its process to the end.
`default` then builds again, untuned, to show what comes from the tuning database. `depth` compares planning,
compiling and one round of tuning for `programs/llama_1b.py` with 2 layers and with 20.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PROGRAMS = Path(__file__).parents[1] / "programs"
UNTUNED = ("--budget", "0", "--no-peers", "--no-profile")
UNTUNED_BAR_SECONDS, DEFAULT_BAR_SECONDS, DEPTH_BAR = 15, 35, 2
# The stages that are neither planning, compiling nor tuning.
OTHER_STAGES = (
    "find tools",
    "capture",
    "check the capture",
    "profile the reference",
    "verify",
    "time",
    "wait for the GPU",
    "total",
)


def caches_in(folder: Path) -> dict[str, str]:
    names = ("STITCH_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    return {name: str(folder / name.lower()) for name in names}


def build_block(title: str, folder: Path, *flags: str) -> tuple[float, Any]:
    program, output = PROGRAMS / "llama_block.py", folder / "build"
    command = [sys.executable, "-m", "stitch", "build", str(program), "-o", str(output), "--json", *flags]
    started = time.monotonic()
    done = subprocess.run(command, env=os.environ | caches_in(folder), capture_output=True, text=True)
    seconds, report = time.monotonic() - started, json.loads(done.stdout)
    if done.returncode:
        raise SystemExit(f"{title}: {report['verdict']}. {report.get('error') or done.stderr}")
    print(f"{title}: {seconds:.1f} s, for a call of {report['timing']['us']:.0f} µs")
    print(f"  {stages(report['seconds'])}")
    return seconds, report


def stages(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {x:.1f}" for name, x in seconds.items() if x >= 0.1)


def untuned(folder: Path) -> bool:
    return build_block("Untuned, without peers or profiles", folder, *UNTUNED)[0] <= UNTUNED_BAR_SECONDS


def default(folder: Path) -> bool:
    seconds, report = build_block("With tuning, profiles and peers", folder)
    skipped = report["profile"]["skipped"] or "none"
    print(f"  {report['speedup']:.3f}x the best peer. Profilers that did not run: {skipped}")
    steps = build_block("Untuned again, with that cache", folder, *UNTUNED)[1]["steps"]
    recalled = sum(step["from_database"] for step in steps)
    print(f"  {recalled} of {len(steps)} steps are from the tuning database")
    return seconds <= DEFAULT_BAR_SECONDS


def depth(folder: Path) -> bool:
    from stitch.driver.build import open_job
    from stitch.driver.options import BuildOptions
    from stitch.frontend.program.load import ProgramOptions, load_program
    from stitch.progress import Progress

    def seconds_for(layers: int) -> float:
        os.environ.update(caches_in(folder / str(layers)))
        settings = ProgramOptions(device="cuda", overrides={"layers": layers})
        # The first round of tuning always runs, and so small a budget allows no other.
        options = BuildOptions(budget=1e-3, peers=False, profile=False, quick=True)
        with open_job(load_program(PROGRAMS / "llama_1b.py", settings), None, options, Progress()) as job:
            job.precompile()  # Now, so that no other stage hides it.
            seconds = job.run().seconds
        total = sum(x for name, x in seconds.items() if name not in OTHER_STAGES)
        print(f"{layers} layers: {total:.1f} s to plan, compile and tune\n  {stages(seconds)}")
        return total

    shallow = seconds_for(2)
    ratio = seconds_for(20) / shallow
    print(f"Ten times the layers take {ratio:.2f} times as long")
    return ratio <= DEPTH_BAR


def main() -> None:
    cases = {case.__name__: case for case in (untuned, default, depth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases)}; by default all")
    names = parser.parse_args().cases or list(cases)
    if unknown := set(names) - cases.keys():
        parser.error(f"there is no case {unknown.pop()}")
    missed = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            missed += [] if cases[name](Path(scratch)) else [name]
    sys.exit(f"Over the bar: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
