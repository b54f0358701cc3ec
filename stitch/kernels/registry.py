"""The registered kernels, and the choice among them for a step."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from stitch.codegen.step_struct import Body
from stitch.errors import ProgramError, UsageError
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority
from stitch.kernels.problem import KernelProblem
from stitch.schedule.plan import FusedPlan, FusedStep, Plan, Step
from stitch.schedule.strategy import Strategy, config_types

# How many ranked candidates come before the early ones, and before the best of each variety.
_BEFORE_EARLY, _BEFORE_VARIETIES = 3, 2


def kernels() -> dict[str, type[Kernel[Any]]]:
    """Every kernel, in the order of their names, which settles ties."""
    kinds = sorted(config_types().items())
    return {name: kind for name, kind in kinds if issubclass(kind, Kernel) and not kind.is_composite}


def supporting(plan: FusedPlan, step: FusedStep) -> Iterator[tuple[type[Kernel[Any]], KernelProblem]]:
    """The kernels that can run `step`, each with its description of it."""
    problems: dict[type[KernelProblem], KernelProblem | None] = {}
    for kernel in kernels().values():
        if kernel.problem_type not in problems:
            problems[kernel.problem_type] = kernel.problem_type.of(plan, step)
        if (problem := problems[kernel.problem_type]) is not None and kernel.supports(problem):
            yield kernel, problem


def candidates(plan: FusedPlan, step: FusedStep) -> list[KernelCandidate]:
    """The strategies that suit `step`, the most promising first. There is at least one."""
    supported = dict(supporting(plan, step))
    offers = [list(kernel.candidates(problem)) for kernel, problem in supported.items()]

    def problem_of(candidate: KernelCandidate) -> KernelProblem:
        return supported[type(candidate.strategy)]

    def estimate(candidate: KernelCandidate) -> float:
        return candidate.strategy.estimate(problem_of(candidate))

    def by_rule(priority: Priority) -> list[KernelCandidate]:
        runs = ([x for x in offer if x.priority is priority] for offer in offers)
        return [x for run in sorted(filter(None, runs), key=lambda run: estimate(run[0])) for x in run]

    ranked = sorted((x for offer in offers for x in offer if x.priority is Priority.RANKED), key=estimate)
    if ranked:
        best, problem = ranked[0], problem_of(ranked[0])
        preferred = replace(best, strategy=best.strategy.preferred(problem))
        ranked = _distinct([preferred, *_varied(ranked)[: problem.shortlist]])
    first, early, late = map(by_rule, (Priority.FIRST, Priority.EARLY, Priority.LATE))
    found = _distinct([*first, *ranked[:_BEFORE_EARLY], *early, *ranked[_BEFORE_EARLY:], *late])
    if not found:
        raise _no_kernel(plan, step)
    return found


def alternatives(plan: Plan, step: Step) -> list[KernelCandidate]:
    """The candidates other than the step's strategy."""
    return [candidate for candidate in candidates(plan, step) if candidate.strategy != step.strategy]


def is_candidate(plan: FusedPlan, step: FusedStep, strategy: Strategy) -> bool:
    return any(candidate.strategy == strategy for candidate in candidates(plan, step))


def safest(plan: FusedPlan, step: FusedStep) -> Strategy:
    """The strategy for `step` that is least likely to fail."""
    for kernel, problem in supporting(plan, step):
        if strategy := kernel.safest(problem):
            return strategy
    return candidates(plan, step)[-1].strategy


def bind(plan: FusedPlan, step: FusedStep, strategy: Strategy) -> tuple[Kernel[Any], KernelProblem]:
    """`strategy` as a kernel, with its description of `step`. Raises UsageError if it cannot run it."""
    if not isinstance(strategy, Kernel):
        raise UsageError(
            f"No kernel is registered as {strategy.name!r}, which {step.name} asks for.",
            "Import the module that registers it.",
        )
    problem = strategy.problem_type.of(plan, step)
    if problem is None or not strategy.supports(problem):
        raise UsageError(
            f"The kernel {strategy.name!r} cannot run {step.name} on {plan.target.arch}.",
            f"Choose one of: {', '.join(dict.fromkeys(x.strategy.name for x in candidates(plan, step)))}.",
        )
    return strategy, problem


def can_generate(step: Step) -> bool:
    """Whether `step_source` can write the step's file."""
    return isinstance(step.strategy, Kernel) and step.strategy.is_generated


def step_source(plan: Plan, step: Step) -> str:
    """The source file of `step`."""
    kernel, problem = bind(plan, step, step.strategy)
    return kernel.emit(problem, Body(plan, step, kernel.member_names))


def _varied(ranked: list[KernelCandidate]) -> list[KernelCandidate]:
    """`ranked`, with the best of each variety moved up."""
    leaders: dict[object, KernelCandidate] = {}
    for candidate in ranked:
        leaders.setdefault((candidate.strategy.name, candidate.variety), candidate)
    return _distinct([*ranked[:_BEFORE_VARIETIES], *leaders.values(), *ranked])


def _distinct(found: Iterable[KernelCandidate]) -> list[KernelCandidate]:
    first: dict[Strategy, KernelCandidate] = {}
    for candidate in found:
        first.setdefault(candidate.strategy, candidate)
    return list(first.values())


def _no_kernel(plan: FusedPlan, step: FusedStep) -> ProgramError:
    types = ", ".join(str(plan.graph[name].type) for name in step.reads)
    return ProgramError(
        f"No kernel can run {step.name} on {plan.target.arch}. It reads {types}.",
        "Register one that does, as docs/kernels.md shows.",
    )
