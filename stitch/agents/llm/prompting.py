"""Fills the prompts in `prompts/`. They hold structure, code and measurements, and no tensor's values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from stitch.agents.feedback import Feedback
from stitch.agents.llm.retrieval import RetrievalIndex
from stitch.artifact.headers import TWINS, HeaderSet, included_names, installed_headers
from stitch.codegen.formula import Formula
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.kernels.loops.frame import body_in_frame, step_formula
from stitch.profile.results import Counters, RooflineClass
from stitch.report import wording
from stitch.schedule.plan import Plan, Step
from stitch.tuning.design import Attempt

NO_FEEDBACK = Feedback()
MAX_EARLIER_ATTEMPTS = 4
# With these, a compact prompt stays within about 256 tokens.
COMPACT_CODE_LENGTH, COMPACT_FINDING_LENGTH = 160, 100

_BASIC_HEADERS = ("step.cuh", "vec.cuh", "reduce.cuh")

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


@dataclass(frozen=True)
class Situation:
    """One step as the Coder and the Verifier see it. `rejected` is the last round's code, if it failed."""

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
    extras = {
        "is_installed": is_installed,
        "passages": index.search(query) if is_installed else [],
        "headers": _shown_headers(situation.source, situation.headers),
        "index": _header_index(situation.headers),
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
    storages = [plan.buffers[name].storage for name in (*step.reads, *step.writes)]
    buffers = []
    for position, name in enumerate((*step.reads, *step.writes)):
        buffer, is_read = plan.buffers[name], position < len(step.reads)
        use = ("read, a weight" if plan.is_weight(name) else "read") if is_read else "written"
        if (
            not is_read
            and buffer.storage in storages[: len(step.reads)]
            and buffer.storage not in plan.eliminated_concats
        ):
            use += f" in place, in the memory of buffer {storages.index(buffer.storage)}"
        buffers.append(
            f"{name}: {plan.graph[name].type}, strides {list(buffer.strides)}, 16-byte aligned; {use}"
        )
    return {
        "s": situation,
        "step": step,
        "target": plan.target,
        "maths": [describe_node(plan.graph[name]) for name in step.nodes],
        "buffers": buffers,
        "symbols": plan.graph.symbols,
        "workspace": plan.storages[step.workspace].nbytes if step.workspace else 0,
        "tf32": plan.graph.precision.tf32_matmul,
        "copies": sum(other.source == step.source for other in plan.by_name.values()),
    }


def describe_node(node: Node) -> str:
    return f"{node}   # {node.origin.code}" if node.origin.code else str(node)


def _shown_headers(source: str, headers: HeaderSet) -> dict[str, str]:
    """What the source includes, in full, after the headers that every step stands on."""
    basic = [name for file in _BASIC_HEADERS for name in headers if name.endswith(f"/{file}")]
    names = [
        name for name in (*basic, *included_names(source)) if name in headers and name.startswith("stitch/")
    ]
    return {name: headers[name].decode(errors="replace").strip() for name in names}


def _header_index(headers: HeaderSet) -> list[str]:
    """Each header with its first line, and whether the shim can run code that includes it."""
    lines = []
    for name in (name for name in headers if name.startswith("stitch/")):
        text = headers[name].decode(errors="replace")
        needs_gpu = (
            "asm volatile" in text and f"{TWINS}/{name}" not in headers and "__CUDA_ARCH__" not in text
        )
        summary = text.partition("\n")[0].removeprefix("// ")
        lines.append(f"<{name}>{' (GPU only)' if needs_gpu else ''}: {summary}")
    return lines
