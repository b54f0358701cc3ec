"""Chooses among a small plan's finalists by the time of the whole call.

The events that time steps also part them, and so hide what a kernel gains by starting during the one before.
"""

from collections.abc import Callable

from stitch.agents.compile_session import CompileSession
from stitch.agents.state import Attempt, Design
from stitch.progress import Progress
from stitch.report.wording import count
from stitch.schedule.roofline import peak_bytes
from stitch.verify.verifier import Candidate, Judge

MAX_SOURCES = 12
FINALISTS_A_SOURCE = 4
MAX_FINALISTS = 24
# Each library in a comparison has packed weights and an arena of its own.
MAX_BYTES = 20e9
MAX_PASSES = 3
# A finalist's step takes at most this factor of the current one's time, and this much more.
BEHIND, BEHIND_US = 1.1, 2.0
MIN_SPEEDUP = 1.001


def finalists(holders: dict[str, Attempt], proposals: list[Attempt], holder: Candidate) -> list[Attempt]:
    """Each source's fastest, then each one's second fastest, and so on."""
    ranked = []
    for source, held in holders.items():
        limit = BEHIND * (held.us or 0.0) + BEHIND_US
        close = [p for p in proposals if p.source == source and not p.failure and p.us and p.us <= limit]
        ranked += list(enumerate(sorted(close, key=lambda p: p.us or 0.0)[:FINALISTS_A_SOURCE]))
    room = min(MAX_FINALISTS, int(MAX_BYTES // max(peak_bytes(holder.plan), 1)))
    return [attempt for _, attempt in sorted(ranked, key=lambda item: item[0])[:room]]


def screen(
    design: Design,
    holders: dict[str, Attempt],
    field: list[Attempt],
    compiler: CompileSession,
    bench: Judge,
    progress: Progress,
    out_of_time: Callable[[], bool],
) -> list[Attempt]:
    """The swaps to make, the largest gain first. A later pass can undo one that hinders another."""
    chosen: dict[str, Attempt] = {}
    for passes in range(MAX_PASSES):
        base = design.with_code({source: attempt.code for source, attempt in chosen.items()})
        swaps = [a for a in (*field, *holders.values()) if a.code != base.code[a.source]]
        with progress.stage("link swaps", count(len(swaps), "swap")):
            built = compiler.candidates([base.with_code({swap.source: swap.code}) for swap in swaps])
        rivals = [
            (swap, rival) for swap, rival in zip(swaps, built, strict=True) if isinstance(rival, Candidate)
        ]
        with progress.stage("compare swaps"):
            comparison = bench.compare([compiler.candidate(base), *(rival for _, rival in rivals)])
        results = [(swap, ratio) for (swap, _), ratio in zip(rivals, comparison.speedups[1:], strict=True)]
        gains: dict[str, Attempt] = {}
        for swap, ratio in sorted(results, key=lambda result: -result[1].median):
            if passes == 0:
                swap.call_speedup = ratio.median
            # The race that follows weeds out luck, so the first pass may act on a gain that is only likely.
            if ratio.median >= MIN_SPEEDUP and (passes == 0 or ratio.interval[0] > 1):
                gains.setdefault(swap.source, swap)
        chosen |= gains
        if not gains or out_of_time():
            break
    return [attempt for source, attempt in chosen.items() if attempt is not holders[source]]
