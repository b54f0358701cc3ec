"""A strategy made of others: one for the example's sizes, and one for each other size that was tuned."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self, TypeVar

from stitch.codegen.cpp import comment, size_expression
from stitch.codegen.step_struct import Body, step_file_text
from stitch.ir.graph import Graph
from stitch.ir.symbolic.expr import Size, evaluate, maximum, names_in, product, var
from stitch.kernels.kernel import Kernel, KernelCandidate, register
from stitch.kernels.problem import KernelProblem
from stitch.kernels.registry import bind, is_candidate, step_source
from stitch.schedule.plan import Frozen, FusedPlan, FusedStep, GemmEpilogue, Plan, Step, StepVariant
from stitch.schedule.roofline import roofline
from stitch.schedule.strategy import Strategy

Sizes = Mapping[str, int]
P = TypeVar("P", bound=FusedPlan)
S = TypeVar("S", bound=FusedStep)


def symbols_of(plan: FusedPlan, step: FusedStep) -> list[str]:
    """The dynamic sizes in the shapes of the step's tensors."""
    return sorted(
        names_in(*(size for name in (*step.reads, *step.writes) for size in plan.graph[name].shape))
    )


def dispatch_size(plan: FusedPlan, step: FusedStep) -> Size:
    """What a step's variants go by: a GEMM's rows, or else the product of the step's dynamic sizes."""
    if isinstance(step.domain, GemmEpilogue) and names_in(step.domain.rows):
        return step.domain.rows
    return product(map(var, symbols_of(plan, step)))


def as_if_example(plan: P, step: S, sizes: Sizes) -> tuple[P, S]:
    """The same plan and step, whose kernels are chosen and estimated as if `sizes` were the example's."""
    if all(plan.graph.example_sizes.get(name, size) == size for name, size in sizes.items()):
        return plan, step
    graph = plan.graph.analysis(_WithExample(tuple(sizes.items())))
    cost = roofline(graph, plan.target, step.nodes, step.reads, step.writes)
    fields: dict[str, Any] = plan.fields() | {"graph": graph}
    return plan.model_construct(**fields), step.model_copy(update=vars(cost))


@dataclass(frozen=True)
class _WithExample:
    sizes: tuple[tuple[str, int], ...]

    def __call__(self, graph: Graph) -> Graph:
        sizes = graph.example_sizes | dict(self.sizes)
        return replace(graph, symbols=tuple(replace(x, example=sizes[x.name]) for x in graph.symbols))


class TunedAt(Frozen):
    """The strategy that was chosen at some `sizes`, which name the step's symbols."""

    sizes: tuple[tuple[str, int], ...]
    strategy: Strategy


class SizedProblem(KernelProblem):
    """Any step with a dynamic size."""

    @classmethod
    def of(cls, plan: FusedPlan, step: FusedStep) -> Self | None:
        return cls(plan, step, ()) if symbols_of(plan, step) else None

    @cached_property
    def size(self) -> Size:
        return dispatch_size(self.plan, self.step)

    def size_at(self, sizes: Sizes) -> int:
        return evaluate(self.size, self.graph.example_sizes | dict(sizes))


@register
class BySize(Kernel[SizedProblem]):
    """Runs the strategy that was tuned nearest to a call's sizes, with that one's own variants.

    Every strategy is right over the whole range, so where one hands over to the next is a matter of speed.
    """

    name: str = "by_size"
    example: Strategy
    others: tuple[TunedAt, ...]

    problem_type = SizedProblem
    header = "dispatch.cuh"
    is_composite = True

    @classmethod
    def candidates(cls, problem: SizedProblem) -> Iterable[KernelCandidate]:
        return ()

    @property
    def at_example(self) -> Strategy:
        return self.example

    def suits(self, plan: FusedPlan, step: FusedStep) -> bool:
        """Whether a step of another plan may inherit it: each part is among the candidates at its sizes."""
        if any([name for name, _ in x.sizes] != symbols_of(plan, step) for x in self.others):
            return False
        if not is_candidate(plan, step, self.example):
            return False
        return all(
            is_candidate(*as_if_example(plan, step, sizes), strategy)
            or strategy == running_at(plan, step, self.example, sizes)
            for sizes, strategy in self.parts[1:]
        )

    def workspace(self, problem: SizedProblem) -> Size:
        return reduce(maximum, {kernel.workspace(own): None for _, kernel, own in self._bound(problem)})

    def reason(self, problem: SizedProblem) -> str:
        kernel, own = bind(problem.plan, problem.step, self.example)
        return kernel.reason(own)

    def variants(self, problem: SizedProblem) -> tuple[StepVariant, ...]:
        """A part serves until halfway to the next one, in ratio, or to the end of its variant there."""
        high, parts = problem.graph.bounds.interval(problem.size)[1], self._bound(problem)
        limits: dict[int, Strategy] = {}
        for number, (size, kernel, own) in enumerate(parts):
            variants = kernel.variants(own) or (StepVariant(up_to=high, strategy=kernel),)
            end = high
            if number + 1 < len(parts):
                middle = math.isqrt(size * (following := parts[number + 1][0]))
                limit = next(x.up_to for x in variants if x.up_to >= middle)
                end = limit if limit < following else middle
            for variant in variants:
                if (limit := min(variant.up_to, end)) > (last := max(limits, default=-1)):
                    if limits.get(last) == variant.strategy:
                        del limits[last]
                    limits[limit] = variant.strategy
        return tuple(StepVariant(up_to=limit, strategy=strategy) for limit, strategy in limits.items())

    def emit(self, problem: SizedProblem, body: Body) -> str:
        """Each variant's own source in a namespace, and the choice among them."""
        step, includes = body.step, {f"#include <stitch/{self.header}>": None}
        includes["#include <stitch/common/index.cuh>"] = None
        sizes_of = {strategy: sizes for sizes, strategy in reversed(self.parts)}
        sections, step_type = [], ""
        for variant in step.variants:
            lines = _source_alone(body.plan, step, variant.strategy, sizes_of.get(variant.strategy, {}))
            includes |= dict.fromkeys(line for line in lines if line.startswith("#include"))
            inside = lines[lines.index("namespace {") + 1 : _last(lines, "}  // namespace")]
            name = f"up_to_{variant.up_to}"
            sections += [
                comment(str(variant.strategy)),
                f"namespace {name} {{",
                *inside,
                f"}}  // {name}",
                "",
            ]
        for variant in reversed(step.variants):
            own = f"up_to_{variant.up_to}::ThisStep"
            choice = f"stitch::DispatchBySize<Size, {variant.up_to}, {own},\n    {step_type}>"
            step_type = choice if step_type else own
        values = {x.name: f"binding.sizes[{position}]" for position, x in enumerate(problem.graph.symbols)}
        size = [
            "struct Size {",
            "  static int64_t of(const stitch::Binding& binding) {",
            "    using namespace stitch;",
            f"    return {size_expression(problem.size, values, problem.graph.bounds)};",
            "  }",
            "};",
        ]
        note = f"It has a strategy for each range of {problem.size}."
        return step_file_text(step, note, includes, [*sections, *size], step_type)

    def __str__(self) -> str:
        others = (f"at {sizes_label(dict(x.sizes))}: {x.strategy}" for x in self.others)
        return "; ".join([str(self.example), *others])

    @property
    def parts(self) -> list[tuple[dict[str, int], Strategy]]:
        """The strategies with their sizes. The first is the example's, and has none."""
        return [({}, self.example), *((dict(x.sizes), x.strategy) for x in self.others)]

    def _bound(self, problem: SizedProblem) -> list[tuple[int, Kernel[Any], Any]]:
        """Each part's size, kernel and problem, the smallest first. Of two at one size, the first counts."""
        parts = {
            problem.size_at(sizes): bind(*as_if_example(problem.plan, problem.step, sizes), strategy)
            for sizes, strategy in reversed(self.parts)
        }
        return [(size, *parts[size]) for size in sorted(parts)]


def running_at(plan: FusedPlan, step: FusedStep, strategy: Strategy, sizes: Sizes) -> Strategy:
    """The plain strategy that runs at `sizes` if the step has `strategy`."""
    problem = SizedProblem(plan, step, ())
    size = problem.size_at(sizes)
    for own, part in strategy.parts if isinstance(strategy, BySize) else [({}, strategy)]:
        if problem.size_at(own) == size:
            return part
    own_variants = step.variants if isinstance(step, Step) and step.strategy == strategy else None
    variants = strategy.variants_in(plan, step) if own_variants is None else own_variants
    return next((x.strategy for x in variants if x.up_to >= size), strategy)


def sizes_label(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def tuned_sizes(plan: Plan) -> list[dict[str, int]]:
    """A few whole sets of sizes, which run the parts of the plan's strategies that the example does not."""
    found: list[dict[str, int]] = []
    for step in plan.by_source.values():
        for sizes in (
            (dict(x.sizes) for x in step.strategy.others) if isinstance(step.strategy, BySize) else ()
        ):
            agreeing = (x for x in found if all(x.get(name, size) == size for name, size in sizes.items()))
            if (known := next(agreeing, None)) is None:
                found.append(sizes)
            else:
                known |= sizes
    return [plan.graph.example_sizes | sizes for sizes in found]


def _source_alone(plan: Plan, step: Step, strategy: Strategy, sizes: Sizes) -> list[str]:
    plan, step = as_if_example(plan, step.model_copy(update={"strategy": strategy, "variants": ()}), sizes)
    return step_source(plan, step).splitlines()


def _last(lines: list[str], line: str) -> int:
    return len(lines) - 1 - lines[::-1].index(line)
