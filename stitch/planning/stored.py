"""Reads the plan of a build. `artifact` knows the file, and lies below the types that are in it."""

from pathlib import Path

from stitch.artifact.documents import read_plan_as
from stitch.schedule.plan import Plan


def read_plan(build: Path) -> Plan:
    return read_plan_as(Plan, build)
