"""Puts a kernel file into a design, in place of every group of steps that it fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stitch.agents.written.matching import Matcher
from stitch.errors import CandidateError
from stitch.planning.kernel_file import KernelFile
from stitch.planning.merges import Group
from stitch.schedule.plan import Merge, PassOptions, Plan, Step
from stitch.schedule.strategy import Strategy
from stitch.toolchain.cache import key_of
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Code, CodingTask, Design


@dataclass
class Designer:
    """Makes designs with written files, from one build's plans."""

    compiler: CompileSession
    _matchers: dict[PassOptions, Matcher] = field(default_factory=dict)

    def matcher(self, choices: PassOptions) -> Matcher:
        """For the generator's own plan under `choices`."""
        choices = choices.with_merges()
        if choices not in self._matchers:
            self._matchers[choices] = Matcher(self.compiler.plan(Design(choices=choices)))
        return self._matchers[choices]

    def generated(self, choices: PassOptions, strategies: Mapping[str, Strategy]) -> Design:
        """A design with the generator's code for every step that is not merged."""
        design = Design(choices=choices)
        tasks = [
            CodingTask(source=source, strategy=strategies.get(source, step.strategy), why="")
            for source, step in self.compiler.plan(design).by_source.items()
            if not step.members
        ]
        written = self.compiler.generate(design, tasks)
        return design.with_code({task.source: code for task, code in zip(tasks, written, strict=True)})

    def with_file(self, design: Design, file: KernelFile, author: str) -> tuple[Design, Step] | None:
        """`design` with `file` wherever it fits, and the first step that it runs. None if it fits nowhere.

        An earlier merge gives way where it overlaps. Raises CandidateError for wrong declarations.
        """
        assert file.pattern is not None
        matcher, old_plan = self.matcher(design.choices), self.compiler.plan(design)
        groups = matcher.find(file.pattern)
        if not groups:
            return None
        merges = _compatible(matcher, [_merge(matcher, file, groups), *design.choices.merges[::-1]])[::-1]
        strategies = design.tuning.strategies
        new = self.generated(design.choices.with_merges(*merges), strategies)
        plan = self.compiler.plan(new)
        code: dict[str, Code] = {}
        for merge in merges[:-1]:
            old = _merged_step(old_plan, merge.groups[0])
            own = design.code[old.source]
            code |= _code(plan, merge, unnamed(old_plan, old, own.text), own.author)
        code |= _code(plan, merges[-1], file, author)
        new = new.with_code(code).model_copy(update={"unmerged": strategies})
        return new, _merged_step(plan, merges[-1].groups[0])


def unnamed(plan: Plan, step: Step, text: str) -> KernelFile:
    """The kernel file whose text in the build of `plan` is `text`."""
    packer = plan.by_name.get(step.packer)
    return KernelFile.from_build(text, packer.source if packer else "")


def replaced_steps(plan: Plan, members: Sequence[str]) -> list[Step]:
    """The steps of `plan` that do any of the work of `members`."""
    names = set(members)
    steps = (step for step in plan.by_name.values() if step.name not in plan.packers)
    return [step for step in steps if not names.isdisjoint(step.members or [step.name])]


def _merge(matcher: Matcher, file: KernelFile, groups: list[Group]) -> Merge:
    plan, step = matcher.plan, matcher.steps.step(groups[0])
    packed = file.bytes_of("packed", plan.graph)
    assert isinstance(packed, int)
    is_packing = matcher.steps.position[groups[0][0]] < len(plan.packing)
    if packed and (is_packing or not any(map(plan.is_weight, step.reads))):
        raise CandidateError("This step has no weights to pack.", "Remove `// stitch packed:` and its class.")
    return Merge(
        groups=tuple(groups),
        workspace=file.bytes_of("workspace", plan.graph),
        packed_bytes=packed,
        packing=key_of(file.text) if packed else "",
    )


def _compatible(matcher: Matcher, merges: Sequence[Merge]) -> list[Merge]:
    """`merges`, without the groups that overlap an earlier one, or that close a cycle with those."""
    taken: set[str] = set()
    free = []
    for group in (group for merge in merges for group in merge.groups):
        if taken.isdisjoint(group):
            free.append(group)
            taken.update(group)
    chosen = free
    if matcher.steps.order(free) is None:
        chosen = []
        for group in free:
            chosen += [group] if matcher.steps.order([*chosen, group]) else []
    left, found = set(chosen), []
    for merge in merges:
        if groups := tuple(group for group in merge.groups if group in left):
            found.append(merge.model_copy(update={"groups": groups}))
            left -= set(groups)
    return found


def _merged_step(plan: Plan, group: Group) -> Step:
    return next(x for x in plan.by_name.values() if x.members == group and x.name not in plan.packers)


def _code(plan: Plan, merge: Merge, file: KernelFile, author: str) -> dict[str, Code]:
    step = _merged_step(plan, merge.groups[0])
    packer = plan.by_name.get(step.packer)
    texts = [(step, file.named(step.source, packer.source if packer else ""))]
    texts += [(packer, f"// {step.source}.cu defines this step.\n")] if packer else []
    return {
        each.source: Code(strategy=each.strategy, text=text, author=author, title=file.title)
        for each, text in texts
    }
