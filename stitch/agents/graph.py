"""The state machine.

planner ─► coder ─► verifier ─ finish ─► final test ─ finish ─► end
   ▲         ▲          │                     │
   └ replan ─┴─ repair, optimise ─────────────┘
"""

import sqlite3
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import langsmith
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

from stitch.agents.state import BuildState, Role
from stitch.errors import HarnessError

# Every route is bounded by the budget, or by a count of repairs or alternatives, well before this.
MAX_TURNS = 10_000


@dataclass(frozen=True)
class Roles:
    planner: Role
    coder: Role
    verifier: Role
    final_test: Role


def state_graph(roles: Roles) -> StateGraph[BuildState]:
    graph = StateGraph(BuildState)
    for name, role in vars(roles).items():
        graph.add_node(name, _node(role))  # type: ignore[call-overload]
    back: dict[Hashable, str] = {"repair": "coder", "optimise": "coder", "replan": "planner"}
    graph.add_edge(START, "planner")
    graph.add_edge("planner", "coder")
    graph.add_edge("coder", "verifier")
    graph.add_conditional_edges("verifier", _route, back | {"finish": "final_test"})
    graph.add_conditional_edges("final_test", _route, back | {"finish": END})
    return graph


def run(
    roles: Roles, start: BuildState, checkpoint: Path, on_resume: Callable[[BuildState], None]
) -> BuildState:
    """Goes on from `checkpoint` if that holds a turn, and otherwise from `start`."""
    config: RunnableConfig = {"configurable": {"thread_id": "build"}, "recursion_limit": MAX_TURNS}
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


def _node(role: Role) -> Callable[[BuildState], dict[str, Any]]:
    def take_turn(state: BuildState) -> dict[str, Any]:
        # LangGraph has made `state` afresh from JSON. Saved as JSON, a checkpoint can run no code.
        role(state)
        return state.model_dump(mode="json")

    return take_turn


def _route(state: BuildState) -> str:
    return state.route
