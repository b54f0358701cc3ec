"""Gathers the evidence on a ModelNew, and works out how much of the model its own kernels compute."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch

from stitch.rubrics.evaluation.loading import LoadedTask
from stitch.rubrics.evaluation.settings import EvaluationSettings, gpu_name
from stitch.rubrics.evidence import Evidence
from stitch.verify import guards
from stitch.verify.candidates import ModuleCandidate, describe_module, screen_module
from stitch.verify.inputs.draws import InputDraws
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.weights import WeightSets
from stitch.verify.reference import Reference
from stitch.verify.results import verdict_of
from stitch.verify.worker.watch import Watch

# A matmul, convolution, attention or RNN counts as this many other operators.
MATMUL_WEIGHT = 8

_MATMUL_LIKE = re.compile(r"mm|mv$|dot|conv|attention|rnn|lstm|gru")


def examine_module(loaded: LoadedTask, path: Path, settings: EvaluationSettings) -> Evidence:
    """The evidence on the ModelNew in the file at `path`.

    PyTorch is forbidden at first. Only a candidate that seems to leave it a part gets a second run.
    """
    can_run_kernels = loaded.task.form != "module" or loaded.device.type == "cuda"
    if decided := screen_module(path, can_run_kernels):
        return Evidence.of_checks([decided])
    if settings.lenient:
        return _run(loaded, path, settings, allow_fallback=True)
    strict = _run(loaded, path, settings, allow_fallback=False)
    if not strict.fallback or strict.own_share <= 0:
        return strict
    lenient = _run(loaded, path, settings, allow_fallback=True)
    # The second run sees only what is done in the open, so anything missing from it was hidden.
    is_open = bool(lenient.fallback) and _weight(lenient.fallback) >= _weight(strict.fallback)
    return lenient if is_open or lenient.outcome != "right" else strict


def _run(loaded: LoadedTask, path: Path, settings: EvaluationSettings, allow_fallback: bool) -> Evidence:
    """Verifies the module once, and times and sanitizes it if it is right."""
    device, us = loaded.device, None
    spec, reference = describe_module(path, loaded.reference, allow_fallback)
    candidate = ModuleCandidate(spec)
    with settings.judge(reference, device) as judge:
        checks = judge.load(candidate)
        if verdict_of(checks) == "pass":
            checks += judge.verify(candidate).checks
        matches = any(check.id == "numbers" and check.status == "pass" for check in checks)
        fallback = next((check.operators for check in checks if check.id == "fallback"), {})
        own_share = _own_share(reference, device, fallback)
        if verdict_of(checks) == "pass" and own_share <= 0:
            checks.append(guards.failed("own-work", "PyTorch computes as much as the whole model"))
        if verdict_of(checks) == "pass" and settings.timed:
            us, timing_checks = judge.time_briefly(candidate, audit=True)
            checks += timing_checks
        if verdict_of(checks) == "pass" and settings.sanitize and device.type == "cuda":
            checks.append(judge.sanitize(candidate, judge.start_sanitizers())())
    return Evidence.of_checks(
        checks,
        compiled=not any(check.did_not_build for check in checks),
        matches=matches,
        level=judge.level,
        own_share=own_share,
        fallback=fallback,
        us=us,
        gpu=gpu_name(device),
    )


def _own_share(reference: Reference, device: torch.device, fallback: Mapping[str, int]) -> float:
    """One less the ratio of the candidate's PyTorch operators to the model's."""
    if not fallback:
        return 1.0
    if "torch.compile" in fallback:
        return 0.0  # Nothing says how much of the model its kernels cover.
    graph, sizes = reference.graph, reference.graph.example_sizes
    draws = InputDraws(graph, [x.to(device) for x in reference.inputs], Randomness(device, "share"))
    weights = WeightSets(reference, device, 0).get("given", sizes)
    sources = weights.values | draws.draw("given", sizes) | draws.hidden(sizes)
    with torch.no_grad(), Watch(device, redzones=False) as watch:
        reference.run_eager(sources)
    return max(1 - _weight(fallback) / max(_weight(watch.compute), 1), 0.0)


def _weight(counts: Mapping[str, int]) -> int:
    """The work that operators stand for, given how often each ran."""
    return sum(count * (MATMUL_WEIGHT if _MATMUL_LIKE.search(name) else 1) for name, count in counts.items())
