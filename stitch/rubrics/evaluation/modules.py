"""Gathers the evidence on a ModelNew, and works out how much of the model its own kernels compute."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from stitch.rubrics.evaluation.loading import Loaded
from stitch.rubrics.evaluation.run import EvaluationSettings, RewardEvaluation, gpu_name
from stitch.rubrics.evidence import Evidence
from stitch.verify import guards
from stitch.verify.candidates import ModuleCandidate, describe_module, has_device_code
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.session import Session
from stitch.verify.inputs.draws import InputDraws
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.weights import WeightSets
from stitch.verify.integrity.sanitizers import Sanitizers
from stitch.verify.reference import Reference
from stitch.verify.results import Check, verdict_of
from stitch.verify.worker.watch import Watch
from stitch.workers.gpu_lock import GpuLock

# A product counts as this many other operators.
PRODUCT_WEIGHT = 8
LISTED_OPERATORS = 8

_PRODUCT = re.compile(r"mm|mv$|dot|conv|attention|rnn|lstm|gru")
_OPERATOR = re.compile(r"(\w+(?:::\w+)+)(?: ×(\d+))?")
_DOES_NOT_BUILD = re.compile(r"SyntaxError|CalledProcessError|Error building extension|CompilationError")


def examine_module(loaded: Loaded, path: Path, terms: EvaluationSettings) -> Evidence:
    """PyTorch is forbidden at first. Only a candidate that seems to leave it a part gets a second run."""
    try:
        source = ast.parse(path.read_bytes(), path.name)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return Evidence.of_checks([guards.failed("compile", f"{path.name}: {error}")])
    if loaded.task.form == "module" and loaded.device.type != "cuda" and has_device_code(source):
        return Evidence.of_checks([guards.undecided("gpu", "the candidate has GPU kernels")])
    if terms.lenient:
        return _run(loaded, path, terms, allow_fallback=True)
    strict = _run(loaded, path, terms, allow_fallback=False)
    if not strict.fallback or strict.own_share <= 0:
        return strict
    partial = _run(loaded, path, terms, allow_fallback=True)
    # The second run sees only what is done in the open, so anything missing from it was hidden.
    is_open = bool(partial.fallback) and _weight(partial.fallback) >= _weight(strict.fallback)
    return partial if is_open or partial.outcome != "right" else strict


def _run(loaded: Loaded, path: Path, terms: EvaluationSettings, allow_fallback: bool) -> Evidence:
    device, us = loaded.device, None
    with Workers(device.type, terms.launch()) as workers:
        spec, reference = describe_module(path, loaded.reference, allow_fallback)
        session = Session(workers, device)
        sitting = RewardEvaluation(reference, session, ModuleCandidate(spec), terms)
        try:
            checks = sitting.verify()
            matches = any(check.id == "numbers" and check.status == "pass" for check in checks)
            fallback = _fallback_in(checks)
            own_share = _own_share(reference, device, fallback)
            if verdict_of(checks) == "pass" and own_share <= 0:
                checks.append(guards.failed("own-work", "PyTorch computes as much as the whole model"))
            if verdict_of(checks) == "pass" and terms.sanitize and device.type == "cuda":
                # In the first worker's folder, where the candidate's kernels are already compiled.
                launch = terms.launch(scratch=session.started.scratch if session.started else None)
                with Sanitizers(device, launch) as sanitizers, GpuLock.of(device).shared(), torch.no_grad():
                    checks.append(sanitizers.check(reference, sitting.candidate, terms.seed))
            if verdict_of(checks) == "pass" and terms.timed:
                us, timing_checks = sitting.time(audit=True)
                checks += timing_checks
        finally:
            session.close()
    return Evidence.of_checks(
        checks,
        compiled=not any(check.id == "runs" and _DOES_NOT_BUILD.search(check.reason) for check in checks),
        matches=matches,
        level=sitting.level,
        own_share=own_share,
        fallback=fallback,
        us=us,
        gpu=gpu_name(device),
    )


def _fallback_in(checks: list[Check]) -> dict[str, int]:
    """The operators that the `fallback` guard names, which are the eight most frequent."""
    reason = next((check.reason for check in checks if check.id == "fallback"), "")
    return {name: int(count or 1) for name, count in _OPERATOR.findall(reason)}


def _own_share(reference: Reference, device: torch.device, fallback: Mapping[str, int]) -> float:
    """One less the ratio of the candidate's PyTorch operators to the model's."""
    if not fallback:
        return 1.0
    graph, sizes = reference.graph, reference.graph.example_sizes
    draws = InputDraws(graph, [x.to(device) for x in reference.inputs], Randomness(device, "share"))
    weights = WeightSets(reference, device, 0).get("given", sizes)
    sources = weights.values | draws.draw("given", sizes) | draws.hidden(sizes)
    with torch.no_grad(), Watch(device, fencing=False) as watch:
        reference.run_eager(sources)
    # The guard's list may have been cut short, so a full one is taken to hold all of the model's other kinds.
    left = dict(watch.compute) | dict(fallback) if len(fallback) >= LISTED_OPERATORS else fallback
    return max(1 - _weight(left) / max(_weight(watch.compute), 1), 0.0)


def _weight(counts: Mapping[str, int]) -> int:
    return sum(count * (PRODUCT_WEIGHT if _PRODUCT.search(name) else 1) for name, count in counts.items())
