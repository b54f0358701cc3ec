"""Re-ranks a small plan's fastest proposals by the time of the whole call.

Steps are timed with CUDA events between them, which defeat PDL overlap. Only a whole call shows that gain.
"""

from collections.abc import Callable

from stitch.progress import Progress
from stitch.report.wording import count
from stitch.schedule.roofline import peak_bytes
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Attempt, Design
from stitch.verify.verifier import Candidate, Judge

MAX_SOURCES = 12
TOP_K_A_SOURCE = 4
MAX_SHORTLIST = 24
# Each library in a comparison has packed weights and an arena of its own.
MAX_BYTES = 20e9
MAX_PASSES = 3
# A shortlisted step takes at most this factor of the incumbent's time, and this much more.
BEHIND, BEHIND_US = 1.1, 2.0
MIN_SPEEDUP = 1.001
# A pass takes seconds. Another follows one that gained this much, since smaller swaps hinder each other less
# than a comparison can show. A swap that surely loses `HOPELESS` is not tried again.
WORTH_A_PASS, HOPELESS = 1.005, 0.98


def shortlist(incumbents: dict[str, Attempt], proposals: list[Attempt], current: Candidate) -> list[Attempt]:
    """The proposals to re-rank: each source's fastest, then each one's second fastest, and so on."""
    ranked = []
    for source, incumbent in incumbents.items():
        limit = BEHIND * (incumbent.us or 0.0) + BEHIND_US
        close = [p for p in proposals if p.source == source and not p.failure and p.us and p.us <= limit]
        ranked += list(enumerate(sorted(close, key=lambda p: p.us or 0.0)[:TOP_K_A_SOURCE]))
    room = min(MAX_SHORTLIST, int(MAX_BYTES // max(peak_bytes(current.plan), 1)))
    return [attempt for _, attempt in sorted(ranked, key=lambda item: item[0])[:room]]


def rerank(
    design: Design,
    incumbents: dict[str, Attempt],
    shortlisted: list[Attempt],
    compiler: CompileSession,
    judge: Judge,
    progress: Progress,
    out_of_time: Callable[[], bool],
) -> list[Attempt]:
    """The swaps to make, the largest gain first. A later pass can undo one that hinders another."""
    chosen: dict[str, Attempt] = {}
    for passes in range(MAX_PASSES):
        base = design.with_attempts(chosen.values())
        swaps = [a for a in (*shortlisted, *incumbents.values()) if a.code != base.code[a.source]]
        with progress.stage("link swaps", count(len(swaps), "swap")):
            built = compiler.candidates([base.with_attempts([swap]) for swap in swaps])
        compiled = [
            (swap, library)
            for swap, library in zip(swaps, built, strict=True)
            if isinstance(library, Candidate)
        ]
        with progress.stage("compare swaps"):
            comparison = judge.compare([compiler.candidate(base), *(library for _, library in compiled)])
        results = [(swap, ratio) for (swap, _), ratio in zip(compiled, comparison.speedups[1:], strict=True)]
        gains: dict[str, Attempt] = {}
        gained = 1.0
        for swap, ratio in sorted(results, key=lambda result: -result[1].median):
            if passes == 0:
                swap.call_speedup = ratio.median
            # The race that follows weeds out luck, so the first pass may act on a gain that is only likely.
            if ratio.median >= MIN_SPEEDUP and (passes == 0 or ratio.interval[0] > 1):
                gained *= ratio.median if gains.setdefault(swap.source, swap) is swap else 1
        chosen |= gains
        if gained < WORTH_A_PASS or out_of_time():
            break
        hopeless = [swap for swap, ratio in results if ratio.interval[1] < HOPELESS]
        shortlisted = [attempt for attempt in shortlisted if attempt not in hopeless]
    return [attempt for source, attempt in chosen.items() if attempt is not incumbents[source]]
