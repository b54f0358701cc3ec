"""Where the marks of the page's figures go. The template draws them, so that every name is escaped there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stitch.report import wording
from stitch.report.model import Report, StepRow
from stitch.schedule.plan import Plan
from stitch.target.spec import Target

ROW_HEIGHT = 22
WIDEST_ARC = 150
PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM = 60, 740, 15, 320


@dataclass(frozen=True)
class Mark:
    """A labelled point of a figure, in pixels. `source` is the file that it links to."""

    x: float
    y: float
    label: str
    detail: str = ""
    source: str = ""
    kind: str = ""


@dataclass(frozen=True)
class StepGraph:
    """A row for each step, in the order of a call. `edges` are SVG paths from a writer to a reader."""

    rows: list[Mark]
    edges: list[str]
    height: int


@dataclass(frozen=True)
class Span:
    """A step's part of a timeline."""

    label: str
    us: float
    kind: str


@dataclass(frozen=True)
class Strip:
    """One row of the timeline: a call, as one tool or estimate sees it."""

    title: str
    spans: list[Span]

    @property
    def us(self) -> float:
        return sum(span.us for span in self.spans)


@dataclass(frozen=True)
class Roofline:
    """The roofline plot. Each roof is its label and the points of its line; the axes are lists of ticks."""

    roofs: list[tuple[Mark, str]]
    points: list[Mark]
    across: list[Mark]
    up: list[Mark]


def kind_of(step: StepRow) -> str:
    """The class that colours a step."""
    if step.strategy.startswith("pytorch"):
        return "pytorch"
    return "attention" if "attention" in step.reason else "product" if step.flops else "loops"


def step_graph(plan: Plan, steps: Sequence[StepRow]) -> StepGraph:
    heights = {step.name: (row + 0.5) * ROW_HEIGHT for row, step in enumerate(steps)}
    pairs = [(heights[a], heights[b]) for a, b in plan.dag().edges if a in heights and b in heights]
    reaches = [min(WIDEST_ARC, 14 * math.sqrt(max((low - high) / ROW_HEIGHT - 1, 0))) for high, low in pairs]
    x = max(reaches, default=0) + 12
    edges = [
        f"M{x:.0f} {high} C{x - reach * 1.3:.0f} {high} {x - reach * 1.3:.0f} {low} {x:.0f} {low}"
        for (high, low), reach in zip(pairs, reaches, strict=True)
    ]
    rows = []
    for step in steps:
        results = ", ".join(str(plan.graph[name].type) for name in plan.by_name[step.name].writes)
        rows.append(Mark(x, heights[step.name], step.name, f"→ {results}", step.source, kind_of(step)))
    return StepGraph(rows, edges, len(steps) * ROW_HEIGHT)


def timeline(report: Report) -> list[Strip]:
    kinds = {step.name: kind_of(step) for step in report.steps}
    strips = [Strip("Floors", [Span(s.name, s.floor_us, kinds[s.name]) for s in report.steps])]
    if any(step.us is not None for step in report.steps):
        strips.append(Strip("CUDA events", [Span(s.name, s.us or 0.0, kinds[s.name]) for s in report.steps]))
    if report.profile and report.profile.timeline:
        launches = report.profile.timeline.launches
        when = f", after round {report.profile.round}" if report.profile.round else ""
        strips.append(Strip(f"Nsys{when}", [Span(x.step, x.us, kinds.get(x.step, "")) for x in launches]))
    return [strip for strip in strips if strip.us > 0]


def roofline(steps: Sequence[StepRow], target: Target) -> Roofline | None:
    """Plots the steps. One without a matmul stands at one FLOP a byte, where height shows bandwidth."""
    shown = {step.source: step for step in steps if step.bytes and (step.us or step.floor_us)}.values()
    if not shown:
        return None
    places = [
        ((s.flops or s.bytes) / s.bytes, (s.flops or s.bytes) / (s.us or s.floor_us) * 1e6) for s in shown
    ]
    intensities, rates = zip(*places, strict=True)
    across = _decades(min(*intensities, 1) / 2, max(*intensities, 2 * target.half_flops / target.bandwidth))
    up = _decades(min(*rates, 10.0 ** across[0] * target.bandwidth), 1.2 * target.half_flops)

    def at(intensity: float, rate: float) -> tuple[float, float]:
        right = (math.log10(intensity) - across[0]) / (len(across) - 1)
        height = (math.log10(rate) - up[0]) / (len(up) - 1)
        x, y = PLOT_LEFT + right * (PLOT_RIGHT - PLOT_LEFT), PLOT_BOTTOM - height * (PLOT_BOTTOM - PLOT_TOP)
        return round(x, 1), round(y, 1)

    roofs, least, most = [], 10.0 ** across[0], 10.0 ** across[-1]
    for name, rate in (
        ("16-bit", target.half_flops),
        ("TF32", target.tf32_flops),
        ("float32", target.fp32_flops),
    ):
        corners = [at(least, least * target.bandwidth), at(rate / target.bandwidth, rate), at(most, rate)]
        roofs.append((Mark(*corners[-1], name), " ".join(f"{x},{y}" for x, y in corners)))
    points = [
        Mark(
            *at(*place),
            s.name,
            f"{wording.time(s.us)}, floor {wording.time(s.floor_us)}",
            s.source,
            kind_of(s),
        )
        for s, place in zip(shown, places, strict=True)
    ]
    return Roofline(
        roofs,
        points,
        [Mark(*at(10.0**power, 10.0 ** up[0]), f"{10.0**power:g}") for power in across],
        [Mark(*at(least, 10.0**power), f"{10.0 ** (power - 12):g}") for power in up],
    )


def _decades(low: float, high: float) -> range:
    return range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
