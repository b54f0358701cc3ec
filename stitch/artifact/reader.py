"""Reads a build's plan and graph, with none of the imports that writing them takes."""

from pathlib import Path

import yaml
from pydantic import TypeAdapter

from stitch.errors import UsageError
from stitch.ir.graph import Graph
from stitch.schedule.plan import Plan

GRAPH = "graph.json"
PLAN = "plan.yaml"

# The C version is ten times as fast, which a plan of thousands of nodes needs.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_plan(build: Path) -> Plan:
    try:
        return Plan.model_validate(yaml.load((build / PLAN).read_bytes(), _LOADER))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise _unreadable(build / PLAN, error) from None


def read_graph(build: Path) -> Graph:
    try:
        return TypeAdapter(Graph).validate_json((build / GRAPH).read_bytes())
    except (OSError, ValueError) as error:
        raise _unreadable(build / GRAPH, error) from None


def _unreadable(path: Path, error: Exception) -> UsageError:
    reason = " ".join(str(error).split())[:200]
    return UsageError(f"Cannot read {path}: {reason}", "Copy the build again, or rebuild it.")
