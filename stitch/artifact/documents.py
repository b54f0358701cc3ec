"""The files of a build that describe it, and which running it does not need: its graph, plan and reports."""

from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, TypeAdapter

from stitch.errors import UsageError
from stitch.ir.graph import Graph

GRAPH = "graph.json"
PLAN = "plan.yaml"
MODEL_NEW = "model_new.py"
EXCHANGES = "exchanges.jsonl"
REPORT = "report.json"
REPORT_PAGE = "report.html"

# The C versions are ten times as fast, which a plan of thousands of nodes needs.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

_Plan = TypeVar("_Plan", bound=BaseModel)


def plan_yaml(plan: BaseModel) -> str:
    fields = plan.model_dump(mode="json")
    return yaml.dump(fields, Dumper=_DUMPER, sort_keys=False, default_flow_style=None, width=110)


def read_plan_as(plan_type: type[_Plan], build: Path) -> _Plan:
    try:
        return plan_type.model_validate(yaml.load((build / PLAN).read_bytes(), _LOADER))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise _unreadable(build / PLAN, error) from None


def write_graph(graph: Graph, build: Path) -> None:
    (build / GRAPH).write_bytes(TypeAdapter(Graph).dump_json(graph) + b"\n")


def read_graph(build: Path) -> Graph:
    try:
        return TypeAdapter(Graph).validate_json((build / GRAPH).read_bytes())
    except (OSError, ValueError) as error:
        raise _unreadable(build / GRAPH, error) from None


def _unreadable(path: Path, error: Exception) -> UsageError:
    reason = " ".join(str(error).split())[:200]
    return UsageError(f"Cannot read {path}: {reason}", "Copy the build again, or rebuild it.")
