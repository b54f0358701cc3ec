"""Fills the prompts in `prompts/`. They hold structure, code and measurements, and no tensor's values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from stitch.agents.feedback import Feedback
from stitch.agents.llm.references import header_outlines, worked_example
from stitch.agents.llm.retrieval import RetrievalIndex
from stitch.artifact.headers import HeaderSet, installed_headers
from stitch.codegen.formula import Formula
from stitch.ir import ops
from stitch.ir.access import is_source, reach
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size
from stitch.ir.traits import is_tf32
from stitch.kernels.loops.frame import body_in_frame, step_formula
from stitch.profile.results import Counters, RooflineClass
from stitch.report import wording
from stitch.schedule.plan import Plan, Step
from stitch.tuning.design import Attempt

NO_FEEDBACK = Feedback()
MAX_EARLIER_ATTEMPTS = 4
# With these, a compact prompt stays within about 256 tokens.
COMPACT_CODE_LENGTH, COMPACT_FINDING_LENGTH = 160, 100

# Of a group's steps, this many have their source shown, if it is no longer than this.
MAX_SOURCES, MAX_SOURCE_LENGTH = 3, 6000
# Longer lists of nodes or steps, which come from unrolled loops, are cut in the middle.
MAX_NODES, MAX_STEPS = 240, 16

HOW_TO_WRITE = (
    "The current source only hands this op to PyTorch, and a file of yours that does so is refused. Write "
    "the op as a kernel: any right file is kept. In its `code`, x0, x1, ... are its operands in order, and "
    "each call is of an operator in `torch.ops`, whose result you must match."
)


def estimate_tokens(text: str) -> int:
    return len(text) // 3


@dataclass(frozen=True)
class Prompt:
    """One request's text. `skill` and `subject` identify its reply in a transcript."""

    skill: str
    subject: str
    system: str
    user: str

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "system", "content": self.system}, {"role": "user", "content": self.user}]

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.system + self.user)


class ReplacedStep(NamedTuple):
    """One of the steps that do a merged step's work now."""

    step: Step
    source: str
    us: float | None
    workspace: Size


@dataclass(frozen=True)
class Situation:
    """One step as the Coder and the Verifier see it. `rejected` is the last round's code, if it failed.

    A group that is not one step yet has no `source`, but `replaced` steps. `tried` has further strategies in
    words, and `parents` the files to build on. One who `submits` has a command to run, and gives no reply.
    """

    plan: Plan
    step: Step
    source: str
    us: float | None = None
    position: RooflineClass | None = None
    counters: Counters | None = None
    attempts: Sequence[Attempt] = field(default_factory=list)
    rejected: str = ""
    finding: Feedback = NO_FEEDBACK
    advice: str = ""
    headers: HeaderSet = field(default_factory=installed_headers, repr=False)
    replaced: Sequence[ReplacedStep] = ()
    tried: Sequence[str] = ()
    parents: Sequence[Attempt] = ()
    submits: bool = False

    @property
    def shown_sources(self) -> dict[str, str]:
        """By name, the sources of the slowest replaced steps."""
        slowest = sorted(self.replaced, key=lambda x: -(x.us or x.step.floor_us))
        short = {x.step.source: x.source for x in slowest if len(x.source) <= MAX_SOURCE_LENGTH}
        return dict(list(short.items())[: MAX_SOURCES if len(self.replaced) <= MAX_STEPS else 1])

    @property
    def fastest(self) -> list[Attempt]:
        """The fastest attempts at this step so far."""
        timed = [attempt for attempt in self.attempts if attempt.us is not None and not attempt.failure]
        return sorted(timed, key=lambda attempt: attempt.us or 0.0)[:MAX_EARLIER_ATTEMPTS]


def render(name: str, skill: str, subject: str, **values: Any) -> list[Prompt]:
    """Fills a template twice: the whole prompt, then a short one for a model whose context it overflows."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "prompts"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template(f"{name}.txt")
    prompts = []
    for whole in (True, False):
        context = template.new_context({"whole": whole, "skill": skill, "time": wording.time, **values})
        system, user = ("".join(template.blocks[part](context)).strip() for part in ("system", "user"))
        prompts.append(Prompt(skill, subject, system, user))
    return prompts


def coder_prompts(situation: Situation, index: RetrievalIndex, compact: bool = False) -> list[Prompt]:
    """The Coder's prompts. The `compact` form asks only for the device function of a pointwise step."""
    plan, step = situation.plan, situation.step
    if compact and (formula := step_formula(plan, step)):
        rejected = body_in_frame(situation.rejected)
        finding = situation.finding if rejected else NO_FEEDBACK
        return [compact_prompt("function", step.source, formula, rejected, finding)]
    kinds = {getattr(plan.graph[name].op, "function", plan.graph[name].op.kind) for name in step.nodes}
    kinds |= {ops.family_of(plan.graph[name].op) for name in step.nodes}
    bound = situation.position.bound if situation.position else ""
    query = " ".join(
        [*sorted(kinds), step.strategy.name, bound, situation.advice, situation.finding.text[:200]]
    )
    # The notes and the prompt's own words name things in the installed headers, which a build's may lack.
    is_installed = situation.headers == installed_headers()
    nodes, sources = (
        [plan.graph[x] for x in step.nodes],
        [situation.source, *situation.shown_sources.values()],
    )
    # An edit of one step can include what that step does. A merge starts from nothing.
    with_wgmma = bool(step.members) and plan.target.has("wgmma")
    extras = {
        "is_installed": is_installed,
        "passages": index.search(query) if is_installed else [],
        "headers": header_outlines(plan.graph, nodes, sources, situation.headers, with_wgmma),
        "example": worked_example(plan.graph, nodes) if is_installed and step.members else "",
    }
    return render("coder", _skill(situation.finding), step.source, **_facts(situation), **extras)


def compact_prompt(
    form: str, subject: str, formula: Formula, rejected: str = "", finding: Feedback = NO_FEEDBACK
) -> Prompt:
    """A prompt for a small model. `form` is `function` for a step, or `forward` for a whole ModelNew."""
    short = {
        "rejected": " ".join(rejected.split())[:COMPACT_CODE_LENGTH],
        "finding": (finding.gist or finding.text)[:COMPACT_FINDING_LENGTH],
    }
    return render("compact", _skill(finding), subject, form=form, formula=formula, **short)[0]


def module_prompt(
    program: str,
    helpers: Mapping[str, str],
    options: Mapping[str, Any],
    rejected: str = "",
    finding: Feedback = NO_FEEDBACK,
) -> Prompt:
    """Asks for a whole ModelNew."""
    files = {"program": program, "helpers": helpers, "options": options}
    return render("module", _skill(finding), "ModelNew", **files, rejected=rejected, finding=finding.text)[0]


def _skill(finding: Feedback) -> str:
    return "feedback to code" if finding else "task to code"


def verifier_prompts(situation: Situation, mode: str, strategies: Sequence[str] = ()) -> list[Prompt]:
    return render("verifier", mode, situation.step.source, **_facts(situation), strategies=strategies)


def _facts(situation: Situation) -> dict[str, Any]:
    plan, step = situation.plan, situation.step
    # A line of the program is named where it begins, and not at each of its nodes.
    nodes = [plan.graph[name] for name in step.nodes]
    maths = [
        str(node) if position and node.origin.code == nodes[position - 1].origin.code else describe_node(node)
        for position, node in enumerate(nodes)
    ]
    replaced = [
        f"{x.step.name}: {x.step.strategy}, floor {wording.time(x.step.floor_us)}"
        + (f", takes {wording.time(x.us)}" if x.us else "")
        + (f", with a workspace of {x.workspace} bytes" if x.workspace != 0 else "")
        for x in situation.replaced
    ]
    is_packing = step in plan.packing
    return {
        "s": situation,
        "step": step,
        "target": plan.target,
        "maths": _cut(maths, MAX_NODES),
        "replaced": _cut(replaced, MAX_STEPS),
        "buffers": [_describe_buffer(plan, step, i) for i in range(len(step.reads) + len(step.writes))],
        "weights": [name for name in step.reads if plan.is_weight(name) and not is_packing],
        "symbols": plan.graph.symbols,
        "workspace": plan.storages[step.workspace].nbytes if step.workspace else 0,
        "tf32": any(is_tf32(plan.graph, node) for node in nodes),
        "copies": sum(other.source == step.source for other in plan.by_name.values()),
    }


def _cut(lines: list[str], most: int) -> list[str]:
    if len(lines) <= most:
        return lines
    head, tail = most - most // 4, most // 4
    return [*lines[:head], f"... and so on, for {len(lines) - most} more lines ...", *lines[-tail:]]


def _describe_buffer(plan: Plan, step: Step, position: int) -> str:
    names = (*step.reads, *step.writes)
    name, storages = names[position], [plan.buffers[x].storage for x in names]
    storage, use = storages[position], "read" if position < len(step.reads) else "written"
    if use == "read" and plan.is_weight(name):
        use += f", a weight{_recipe(plan, name)}"
    elif (
        use == "written" and storage in storages[: len(step.reads)] and storage not in plan.eliminated_concats
    ):
        use += f" in place, in the memory of buffer {storages.index(storage)}"
    return f"{name}: {plan.graph[name].type}, strides {list(plan.buffers[name].strides)}; {use}"


def _recipe(plan: Plan, name: str) -> str:
    """How a packed weight comes from the model's own, if that is short."""
    made = reach(plan.graph, [name], lambda x: is_source(plan.graph[x]))[0]
    return f", packed as {'; '.join(str(plan.graph[x]) for x in made[::-1])}" if 0 < len(made) <= 4 else ""


def describe_node(node: Node) -> str:
    return f"{node}   # {node.origin.code}" if node.origin.code else str(node)
