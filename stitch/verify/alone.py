"""Judges one step through the shim, in a model that is too much work for it.

Only that step is compiled and run. PyTorch computes what it reads, from the model's own earlier nodes.
"""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from stitch.ir import ops
from stitch.ir.access import is_source, reach
from stitch.ir.graph import Graph
from stitch.planning.sources import host_sources, step_file, write_files
from stitch.progress import Progress
from stitch.schedule.memory.arena import arrange_arena
from stitch.schedule.plan import FusedPlan, Plan, Step
from stitch.toolchain.find import sanitizer_environment
from stitch.toolchain.library import compile_library
from stitch.verify import guards, structure
from stitch.verify.candidates import Candidate
from stitch.verify.client.faults import name_fault
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.session import Session
from stitch.verify.guards import Stopped
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.schedule import Case, make_schedule
from stitch.verify.inputs.weights import SetName, WeightSet, WeightSets
from stitch.verify.integrity.rebuild import Rebuild
from stitch.verify.integrity.sanitizers import first_finding
from stitch.verify.numerics.oracle import Oracle
from stitch.verify.reference import Reference
from stitch.verify.results import Check, Trial, Verification, verdict_of
from stitch.verify.steps import BlindWalk, StepWalk
from stitch.verify.trials import Trials

CPU = torch.device("cpu")
# A model with more operations a call, or with more nodes, takes minutes to compile and to run on the shim.
MOST_WORK, MOST_NODES = 2e8, 400
# Beside its smallest sizes and one ragged set, a step runs at those that take no more operations than this.
MOST_STEP_WORK = 2e9
SECONDS = 300.0


def is_too_large(graph: Graph) -> bool:
    return structure.work(graph, graph.example_sizes) > MOST_WORK or len(graph.nodes) > MOST_NODES


class _Alone(StepWalk):
    """Checks one step of the plan, on given values."""

    def check_alone(self, step: Step, reads: Mapping[str, Tensor], probed: bool) -> None:
        self._session.open(self._handle)
        self._check(step, reads, probed)


class _BlindAlone(_Alone, BlindWalk):
    """Only runs it."""


@dataclass
class StepAlone:
    """The checks of the step `name`: audits, numbers at several sizes, probes and AddressSanitizer."""

    reference: Reference
    name: str
    seed: int
    workers: Workers
    progress: Progress
    _weights: dict[SetName, WeightSet] = field(default_factory=dict)

    def verify(self, src: Path, plan: Plan) -> Verification:
        """`src` has the sources of the whole `plan`."""
        step = plan.by_name[self.name]
        part, trials = _only(plan, step), list[Trial]()
        launch = replace(self.workers.launch, environment=sanitizer_environment())
        with tempfile.TemporaryDirectory(prefix="stitch-step-") as scratch:
            own = write_files(host_sources(part), Path(scratch))
            (own / "steps").mkdir()
            for file in map(step_file, part.by_source):
                shutil.copyfile(src / file, own / file)
            with Rebuild(own, part, plan.target.arch, CPU, True, None) as rebuild:
                checks = [rebuild.audit]
                if verdict_of(checks) == "pass":
                    with self.progress.stage("compile"):
                        libraries = rebuild.libraries()
                    checks += rebuild.check(libraries, allow_fallback=False)
            cases = _cases(plan, step)
            if verdict_of(checks) == "pass" and not cases:
                checks.append(
                    guards.undecided("sizes", "it compiles, but even this step is too much for a CPU")
                )
            if verdict_of(checks) != "pass":
                return Verification.of(checks, level="compile", seed=self.seed)
            candidate = Candidate.of(libraries.to_run, plan, self.reference, plan.target.arch, CPU)
            with Workers(CPU.type, launch) as sanitizing, torch.no_grad():
                with self.progress.stage("verify", f"{step.name} alone"):
                    checks += self._numbers(candidate, step, cases, trials)
                if verdict_of(checks) == "pass":
                    with self.progress.stage("sanitize"):
                        library = compile_library(own, None, plan.target.arch, "host", sanitize=True).path
                        checks.append(
                            self._sanitize(replace(candidate, library=library), step, cases[0], sanitizing)
                        )
        checks.append(guards.not_run("model", "it is too large for the shim, so only the step was judged"))
        return Verification.of(
            checks, level="host", seed=self.seed, trials=trials, not_run=list(candidate.not_run)
        )

    def _numbers(
        self, candidate: Candidate, step: Step, cases: Sequence[Case], trials: list[Trial]
    ) -> list[Check]:
        """Compares the step with float64 in each case, and probes it in the first."""
        session, is_weak = Session(self.workers, CPU), False
        session.allowance = SECONDS
        try:
            for case in cases:
                walk, reads = self._walk(_Alone, session, candidate, step, case)
                # A hard draw can overflow before it reaches the step.
                if case is cases[0] or not any(x.float().isnan().any() for x in reads.values()):
                    walk.check_alone(step, reads, probed=case is cases[0])
                trials += walk.trials
                is_weak |= case is cases[0] and bool(walk.weak)
        except Stopped as stopped:
            return [stopped.check.model_copy(update={"step": step.name})]
        finally:
            session.close()
        if is_weak:
            return [guards.undecided("controls", "zeros would pass in this step too")]
        all_sizes = (" ".join(f"{name}={size}" for name, size in case.sizes.items()) for case in cases)
        where = ", ".join(dict.fromkeys(all_sizes))
        worst = max((trial.margin for trial in trials if trial.margin is not None), default=None)
        return [
            guards.passed("steps", f"{len(trials)} draws and probes", worst),
            guards.passed("sizes", where),
        ]

    def _sanitize(self, candidate: Candidate, step: Step, case: Case, workers: Workers) -> Check:
        session, trouble = Session(workers, CPU, bare=True), ""
        session.allowance = SECONDS
        try:
            walk, reads = self._walk(_BlindAlone, session, candidate, step, case)
            walk.check_alone(step, reads, probed=False)
        except Stopped as stopped:
            trouble = stopped.check.reason
        finally:
            output = session.close()
        if report := first_finding(output) or trouble:
            return guards.failed(
                "sanitizer", "AddressSanitizer", step.name, detail=name_fault(report), private=report
            )
        return guards.passed("sanitizer", "AddressSanitizer")

    def _walk(
        self, kind: type[_Alone], session: Session, candidate: Candidate, step: Step, case: Case
    ) -> tuple[_Alone, Mapping[str, Tensor]]:
        """A walk for `case`, and what the step reads in that case of the whole model."""
        graph, sizes, random = candidate.plan.graph, case.sizes, Randomness(CPU, self.seed, str(case))
        draws = Trials(self.reference, session, candidate.handle, random).draws
        if case.weights not in self._weights:
            self._weights = {
                case.weights: WeightSets(self.reference, CPU, self.seed).get(case.weights, sizes)
            }
        values = self._weights[case.weights].values | draws.draw(case.draw, sizes) | draws.hidden(sizes)
        earlier = set(reach(graph, step.reads, lambda name: is_source(graph[name]))[0])
        computed = {name: name for name in step.reads if name in earlier}
        oracle = Oracle(graph, [node.name for node in graph.nodes if node.name in earlier], computed, random)
        values |= {name: x.whole() for name, x in oracle.in_own_types(values, sizes).items()}
        walk = kind(candidate.plan, session, candidate.handle, case, random)
        return walk, {name: values[name] for name in step.reads}


def _only(plan: Plan, step: Step) -> Plan:
    """A plan for a library that has `step`, and its packer, and no other."""
    own = [plan.by_name[name] for name in (step.packer, step.name) if name]
    used = {plan.buffers[value].storage for x in own for value in (*x.reads, *x.writes)}
    storages = {name: x for name, x in plan.storages.items() if x.kind != "arena" or name in used}
    parts = {
        "packing": [x for x in own if x in plan.packing],
        "steps": [x for x in own if x not in plan.packing],
        "waits": {},
        "storages": storages,
        "buffers": {name: x for name, x in plan.buffers.items() if x.storage in storages},
    }
    workspaces = {x.source: plan.storages[x.workspace].nbytes if x.workspace else 0 for x in own}
    return Plan.model_validate(
        arrange_arena(FusedPlan.model_validate(plan.fields() | parts), workspaces).fields()
    )


def _cases(plan: Plan, step: Step) -> list[Case]:
    """Each affordable size, then each kind of draw at a small and ragged one. None if all are too large."""
    graph = plan.graph
    reads = [replace(graph[name], op=ops.Input(i), inputs=()) for i, name in enumerate(step.reads)]
    own = replace(
        graph, nodes=(*reads, *(graph[name] for name in step.nodes)), outputs=step.writes, mutations={}
    )
    cases = make_schedule(own, CPU.type, True, step.name).cases
    distinct = {str(case.sizes): case.sizes for case in cases}.values()
    by_work = sorted(distinct, key=lambda sizes: structure.work(own, sizes))
    light = [
        x for position, x in enumerate(by_work) if position < 2 or structure.work(own, x) <= MOST_STEP_WORK
    ]
    chosen = [Case("signed", "he-scaled", sizes) for sizes in (*light[1:2], *light[:1], *light[2:])]
    if chosen and structure.work(own, small := chosen[0].sizes) <= MOST_STEP_WORK:
        kinds = dict.fromkeys((case.draw, case.weights) for case in cases if case.weights != "given")
        chosen += [Case(*kind, small) for kind in kinds if kind != ("signed", "he-scaled")]
    return chosen
