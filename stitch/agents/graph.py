"""The state machine. Nodes do the work, and every choice of what runs next is an edge in this file.

Planner    plan ◄───────────────────────────────────────────────────────────────── replan ──────────┐
            ▼                                                                                       │
Coder      generate ◄───────────────────────────────────────────────────────────── repair, optimise ┤
            ├───────────────────┐                                                                   │
            ▼                   ▼                                                                   │
Verifier   tune ─► select ─► compile ─► check ─► race ─► close_round ─► measure ─► profile ─► diagnose
                     ▲                    │                                                    ▼    ▲
                     └─────── blame ◄─────┘                                          end ◄─ final_test

Where `diagnose` would finish, `race_kernels` tries the user's folder of kernels, and then `review` brings
in the language models. It leads to `ask_for_plan` and `adopt_plan`, or to `rewrite` and `audit`.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import langsmith
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

from stitch.agents.coder import Coder
from stitch.agents.planner import Planner
from stitch.agents.state import BuildState, Route
from stitch.agents.verifier import Verifier
from stitch.agents.written.contest import Contest
from stitch.agents.written.lasting import KernelFolder
from stitch.errors import HarnessError
from stitch.tuning.race import may_race

if TYPE_CHECKING:
    from stitch.agents.llm.session import ModelRoles

# Every route is bounded by the budget, or by a count of repairs or alternatives, well before this.
MAX_NODE_RUNS = 50_000

# A node works by changing the state, which is its own copy. An edge names the next node, or chooses it.
NodeFunction: TypeAlias = Callable[[BuildState], None]
Edge: TypeAlias = str | Callable[[BuildState], str]

_NODE_FOR: dict[Route, str] = {
    "repair": "generate",
    "optimise": "generate",
    "replan": "plan",
    "finish": "final_test",
    "ask_for_plan": "ask_for_plan",
    "adopt_plan": "adopt_plan",
    "rewrite": "rewrite",
}
# The nodes whose time counts towards a tuning round's length, and towards the language models' budget.
_JUDGING = {"audit", "tune", "select", "compile", "check", "blame", "race", "measure"}


@dataclass(frozen=True)
class Roles:
    """The built-in roles, with the language models and the folder of `kernels`, if there are any."""

    planner: Planner
    coder: Coder
    verifier: Verifier
    models: ModelRoles | None = None
    kernels: Path | None = None

    def nodes(self) -> dict[str, tuple[NodeFunction, Edge]]:
        """Each node by name, with the edge that leaves it."""
        verifier, models = self.verifier, self.models and self.models.writing_to(self.kernels)
        nodes: dict[str, tuple[NodeFunction, Edge]] = {
            "plan": (self.planner.plan, self._after_plan),
            "generate": (self.coder.generate, _after_generate),
            "tune": (verifier.tune, "select"),
            "select": (verifier.select, _next_combination),
            "compile": (verifier.compile, _after_verification),
            "check": (verifier.check, _after_verification),
            "blame": (verifier.blame, "select"),
            "race": (verifier.race, _next_combination),
            "close_round": (verifier.close_round, self._after_round),
            "measure": (verifier.measure, self._after_measure),
            "profile": (verifier.profile, "diagnose"),
            "diagnose": (verifier.diagnose, self._after_diagnose),
            "final_test": (verifier.final_test, _after_final_test),
        }
        if self.kernels:
            folder = KernelFolder(self.kernels, Contest.of(verifier), self.planner.start.choices.disabled)
            nodes["race_kernels"] = (folder.race_kernels, self._after_diagnose)
        if models:
            nodes |= {
                "greet": (models.panel.greet, "ask_for_plan"),
                "ask_for_plan": (models.planner.ask_for_plan, _after_ask_for_plan),
                "adopt_plan": (models.planner.adopt_plan, _after_adopt_plan),
                "rewrite": (models.coder.rewrite, "audit"),
                "audit": (models.verifier.audit, "close_round"),
                "advise": (models.verifier.advise, "generate"),
                "review": (models.verifier.review, _follow_route),
            }
        return nodes

    def _after_plan(self, state: BuildState) -> str:
        return "greet" if self.models and state.round.kind == "plan" else "generate"

    def _after_round(self, state: BuildState) -> str:
        return "measure" if self.verifier.needs_measuring(state) else "diagnose"

    def _after_measure(self, state: BuildState) -> str:
        return "profile" if self.verifier.needs_profiling(state) else "diagnose"

    def _after_diagnose(self, state: BuildState) -> str:
        # A model's plan goes first, since one that won later would leave the kernels behind.
        awaits_plan = self.models and self.models.planner.has_untried_plan(state)
        if self.kernels and state.route == "finish" and not state.kernels_tried and not awaits_plan:
            return "race_kernels"
        if self.models and state.route == "finish":
            return "review"
        if self.models and state.route == "optimise" and not self.models.panel.has("coder"):
            return "advise"
        return _follow_route(state)


def _follow_route(state: BuildState) -> str:
    return _NODE_FOR[state.route]


def _after_generate(state: BuildState) -> str:
    return "tune" if state.round.kind == "optimise" else "compile"


def _next_combination(state: BuildState) -> str:
    return "compile" if state.sweep and state.sweep.chosen else "close_round"


def _after_verification(state: BuildState) -> str:
    if state.draft_verification is None:
        return "check"
    # A draft that had no incumbent to beat is accepted by now, or has failed.
    if state.round.accepted or state.best is None:
        return "close_round"
    if may_race(state.draft_verification, state.verification):
        return "race"
    return "blame" if state.sweep else "close_round"


def _after_final_test(state: BuildState) -> str:
    return END if state.route == "finish" else "diagnose"


def _after_ask_for_plan(state: BuildState) -> str:
    # The plan that is asked for at the start waits until the built-in search has ended.
    return "adopt_plan" if state.route == "ask_for_plan" else "generate"


def _after_adopt_plan(state: BuildState) -> str:
    return "generate" if state.tasks else "close_round"


def state_graph(roles: Roles) -> StateGraph[BuildState]:
    graph = StateGraph(BuildState)
    graph.add_edge(START, "plan")
    for name, (function, edge) in roles.nodes().items():
        graph.add_node(name, _node(name, function, roles.verifier.progress.clock))  # type: ignore[call-overload]
        if isinstance(edge, str):
            graph.add_edge(name, edge)
        else:
            graph.add_conditional_edges(name, edge)
    return graph


def run(
    roles: Roles, start: BuildState, checkpoint: Path, on_resume: Callable[[BuildState], None]
) -> BuildState:
    """Runs the graph to its end: from the last node that `checkpoint` holds, or else from `start`."""
    config: RunnableConfig = {"configurable": {"thread_id": "build"}, "recursion_limit": MAX_NODE_RUNS}
    try:
        # Tracing would send the model's code to a service whenever the environment asks for it.
        with (
            langsmith.tracing_context(enabled=False),
            closing(sqlite3.connect(checkpoint, check_same_thread=False)) as database,
        ):
            saver = SqliteSaver(database, serde=JsonPlusSerializer(allowed_msgpack_modules=None))
            machine = state_graph(roles).compile(saver)
            saved = machine.get_state(config).values
            if saved:
                on_resume(BuildState(**saved))
            first: Any = None if saved else start.model_dump(mode="json")
            return BuildState(**machine.invoke(first, config, durability="sync"))
    except sqlite3.DatabaseError as error:
        is_disk = isinstance(error, sqlite3.OperationalError)
        fix = (
            "Check the free space and the permissions there." if is_disk else "Build again without --resume."
        )
        raise HarnessError(f"The checkpoint {checkpoint} cannot be used: {error}.", fix) from None


def _node(
    name: str, function: NodeFunction, clock: Callable[[], float]
) -> Callable[[BuildState], dict[str, Any]]:
    def run_node(state: BuildState) -> dict[str, Any]:
        began = clock()
        function(state)
        if name in _JUDGING and state.sweep:
            state.sweep.seconds += clock() - began
        if name in _JUDGING and state.round.kind == "rewrite":
            state.model_seconds += clock() - began
        # LangGraph makes each node's state afresh from this. Saved as JSON, a checkpoint can run no code.
        return state.model_dump(mode="json")

    return run_node
