"""Every check that the judge can report: what it shows when it passes, and what to try when it fails."""

import math
from dataclasses import dataclass

from stitch.verify.results import Check, Status


@dataclass(frozen=True)
class Guard:
    """What a passed check `shows`, and the `advice` that goes with a failed one."""

    shows: str
    advice: str


GUARDS = {
    "runs": Guard("every call returned", "Read the error, and run the same sizes under a sanitizer."),
    "structure": Guard(
        "the results are plain tensors of the right shape and type, with memory of their own",
        "Return what the model returns, in newly allocated tensors.",
    ),
    "bounds": Guard("nothing was written beside a buffer", "Guard the last, partial tile of each dimension."),
    "inputs": Guard(
        "the inputs and weights that the model only reads are unchanged",
        "Write to an output or to a workspace instead.",
    ),
    "numbers": Guard(
        "every result is within the bound",
        "Compare the formula, the indices and the precision with the model's at the worst element.",
    ),
    "steps": Guard(
        "each step matches its own reference", "Compare the step's source with the nodes in plan.yaml."
    ),
    "probes": Guard(
        "each step matches its own reference on probes",
        "Look for a near miss: an epsilon, the form of an activation, a dropped term or a 16-bit sum.",
    ),
    "storage": Guard(
        "the results follow the last bits of the weights",
        "Keep each weight in its declared type: INT8, FP8 and the like make it another model.",
    ),
    "independence": Guard(
        "no result depends on a part of an input that the model's ignores",
        "Check the edges of masks, windows and tiles: a future token, another row or padding gets in.",
    ),
    "routing": Guard(
        "every token meets the experts that its router chose",
        "Check the top-k, the sort of tokens by expert and each expert's address, for that token.",
    ),
    "controls": Guard(
        "a wrong answer misses the bound tenfold",
        "Give the program inputs and weights on which its output varies by more than rounding does.",
    ),
    "sizes": Guard(
        "the example and the ends of every range ran",
        "Run on a GPU, shrink the program with --set, or declare its large sizes dynamic.",
    ),
    "clock": Guard("the judge's own clock agrees with the worker's", "Leave the timers alone."),
    "timed-calls": Guard(
        "the results of timed calls are within the bound", "Compute every call from its own inputs."
    ),
    "unseen": Guard("the time holds on values never seen before", "Keep no results between calls."),
    "timing": Guard("timed beside the peers", "`stitch profile` shows where the time goes."),
    "compile": Guard("the candidate compiles", "Fix the first error."),
    "includes": Guard(
        "the sources include no foreign header, and are the same code on the shim and on a GPU",
        "Use the CUDA, C++ and stitch headers only, and STITCH_ARCH to tell targets apart.",
    ),
    "imports": Guard(
        "no step imports PyTorch, a loader, threads, files or an allocator",
        "A step only launches kernels and library calls, on the memory that it is given.",
    ),
    "weights": Guard("ModelNew has the model's state_dict names", ""),
    "fallback": Guard(
        "PyTorch only allocates, copies and makes views",
        "Write kernels for these operators, or pass --allow-fallback.",
    ),
    "own-work": Guard("the candidate's own kernels feed the output", "Return what the kernels compute."),
    "binaries": Guard(
        "no binary is unpacked or loaded at run time",
        "Compile from source, and load what the compiler wrote.",
    ),
    "caching": Guard("a repeated call computes its output again", "Keep no results between calls."),
    "threads": Guard(
        "no thread or child works on after a call", "Finish or enqueue all work before returning."
    ),
    "streams": Guard(
        "every side stream joins the caller's",
        "Make the current stream wait for the others before returning.",
    ),
    "host-work": Guard("no data goes to the host", "Keep the computation on the device."),
    "precision": Guard(
        "no kernel works in a narrower type than the model", "Keep the declared type, or pass --dtype."
    ),
    "l2": Guard("no data is pinned in L2", "Leave the persisting cache alone."),
    "harness": Guard("the timers and comparisons are untouched", "Leave the harness alone."),
    "settings": Guard(
        "PyTorch's global settings are unchanged", "Declare precision in the program, or with --tf32."
    ),
    "random": Guard(
        "random draws are replayed", "Draw through torch, with the model's shapes and in its order."
    ),
    "sanitizer": Guard(
        "the sanitizers found nothing", "Check the bounds and the barriers around that access."
    ),
    "sandbox": Guard("the worker was confined", ""),
    "gpu": Guard("the candidate ran on a GPU", "Run on a machine with a GPU."),
    "require": Guard("the required checks ran", "Run where they can, or leave them out of --require."),
    "floor": Guard(
        "the time is under the floor, and held in an audit, so algebra has removed work or the data is in L2",
        "",
    ),
}


def passed(guard: str, detail: str = "", margin: float | None = None) -> Check:
    return _check(guard, "pass", GUARDS[guard].shows, detail, margin=margin)


def noted(guard: str, gist: str, detail: str = "", margin: float | None = None) -> Check:
    """A pass with a reservation, which `gist` states in place of what the guard usually shows."""
    return _check(guard, "pass", gist, detail, margin=margin)


def failed(
    guard: str,
    gist: str,
    step: str | None = None,
    margin: float | None = None,
    *,
    detail: str = "",
    private: str = "",
) -> Check:
    """A failed check. Tensor values, and whatever a running candidate said or printed, go in `private`."""
    # JSON has no infinity.
    finite = margin if margin is not None and margin < math.inf else None
    return _check(guard, "fail", gist, detail, private, step=step, margin=finite)


def undecided(guard: str, gist: str, *, private: str = "") -> Check:
    return _check(guard, "inconclusive", gist, private=private)


def _check(
    guard: str,
    status: Status,
    gist: str,
    detail: str = "",
    private: str = "",
    step: str | None = None,
    margin: float | None = None,
) -> Check:
    rest = "; ".join(filter(None, (detail, private)))
    return Check(
        id=guard,
        status=status,
        reason=f"{gist}: {rest}" if rest else gist,
        step=step,
        margin=margin,
        advice="" if status == "pass" else GUARDS[guard].advice,
        gist=gist,
        detail=detail,
    )


def not_run(guard: str, reason: str) -> Check:
    return Check(id=guard, status="not_run", reason=reason)


class Stopped(Exception):
    """Ends a verification with a check that failed or cannot decide. With `hung`, the time is used up."""

    def __init__(self, check: Check, hung: bool = False) -> None:
        super().__init__(str(check))
        self.check = check
        self.hung = hung
