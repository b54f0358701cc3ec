"""The Plan: which steps run, what each computes, and where every tensor lives."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from stitch.ir import ops
from stitch.ir.access import is_heavy_op, is_source, reach
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Size
from stitch.schedule.strategy import Strategy
from stitch.schedule.upgrade import upgrade_plan
from stitch.schedule.validate import plan_faults
from stitch.target.spec import Target

if TYPE_CHECKING:
    import networkx as nx

Lanes = Literal["rows", "cols", "none"]
# How a window moves along a dimension: its span, its stride and the padding before it.
Slide = tuple[int, int, int]
StorageKind = Literal["input", "draw", "output", "weight", "state", "packed", "arena"]


class Frozen(BaseModel):
    """An immutable record, which refuses fields that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Storage(Frozen):
    """A block of device memory that starts on a 16-byte boundary.

    Inputs, draws, outputs, weights and state are dense and row-major; the first three have a `position`.
    Weights, state and packed weights have a `key`, which for a packed one also names the packing.
    An arena block lives from step `first` to step `last` of its phase. At any sizes, it starts at the
    next 256-byte boundary above every block of lower `rank` that is alive at the same time.
    """

    kind: StorageKind
    nbytes: Size
    position: int = 0
    key: str = ""
    phase: Literal["pack", "run"] = "run"
    first: int = 0
    last: int = 0
    rank: int = 0


class Buffer(Frozen):
    """The layout of one value, in elements. It starts on a 16-byte boundary.

    Values share a storage when one updates the other in place, is a part of the other, or borrows an output.
    """

    storage: str
    strides: tuple[Size, ...]
    offset: Size = 0


class Domain(Frozen):
    """The `rows` by `cols` grid that a step's generated code runs over.

    `places` gives, in terms of `_row` and `_col`, the element that each result computes there; for a
    reduction or a scatter, the element that it takes in. Reductions run over the columns. `lanes` is the
    direction in which memory is contiguous.

    In a matmul's epilogue, `ratio` columns of the product make one column of the grid, each result covers
    the columns in `spans`, and all that it reads lies in one aligned `window` of the product's columns.
    If it is `cropped`, every result reads its own column only, and places outside a result are skipped.

    A direct convolution's one result may be `pooled`, and its place is then that of a finished element.
    For the images and each spatial dimension, that gives the result's dimension and the window under it.
    """

    rows: Size
    cols: Size
    places: dict[str, tuple[Size, ...]]
    lanes: Lanes
    spans: dict[str, tuple[Size, Size]] = {}
    ratio: int = 1
    window: int = 1
    cropped: bool = False
    pooled: tuple[tuple[int | None, Slide], ...] = ()


class FusedStep(Frozen):
    """Computes the values `writes` from the values `reads` through `nodes`, all named as in the plan's graph.

    Its code gets the buffers of `reads`, then of `writes`, and is the file `src/steps/<source>.cu`.
    Steps that differ only in their buffers share a source. Costs are at the example sizes.
    """

    name: str
    source: str
    nodes: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    domain: Domain | None = None
    workspace: str | None = None
    flops: int
    bytes: int
    floor_us: float


class StepVariant(Frozen):
    """The strategy for one range of a step's dynamic size, such as a GEMM's rows, which ends at `up_to`."""

    up_to: int
    strategy: Strategy


class Step(FusedStep):
    """A fused step with its kernel.

    `strategy` runs at the example sizes. If others run at other sizes, `variants` has them all, ascending.
    """

    strategy: Strategy
    variants: tuple[StepVariant, ...] = ()
    reason: str


# The switches in plans, tunings and reports of format 1, and the passes that each stood for.
_RELEASED_SWITCHES = {
    "merge_projections": ("merge_projections",),
    "algebra": ("slice_pushdown", "concat_moments", "fold_affine", "cheaper_functions"),
    "direct_convolutions": ("direct_convolutions",),
    "fuse_chains": ("b2b_gemm",),
    "fuse_norms": ("rmsnorm_gemm",),
}


class PassOptions(Frozen):
    """The options that shape a whole plan. A replan changes one of them.

    `disabled` names the passes that do not run. Nodes in one of the `groups` share a step where they can,
    and nodes in different ones never do.
    """

    disabled: tuple[str, ...] = ()
    fuse_epilogues: bool = True
    groups: tuple[tuple[str, ...], ...] = ()

    def without(self, *passes: str) -> PassOptions:
        return PassOptions.model_validate(dict(self) | {"disabled": (*self.disabled, *passes)})

    @field_validator("disabled")
    @classmethod
    def _as_a_set(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(names)))

    @model_validator(mode="before")
    @classmethod
    def _from_released_switches(cls, stored: object) -> object:
        if not isinstance(stored, dict) or "disabled" in stored:
            return stored
        off = [
            name for old, names in _RELEASED_SWITCHES.items() if not stored.get(old, True) for name in names
        ]
        return {key: value for key, value in stored.items() if key not in _RELEASED_SWITCHES} | {
            "disabled": off
        }


class FusedPlan(Frozen):
    """A plan before its kernels are chosen, which is what a kernel is asked about.

    `packing` runs when weights are set, and `steps` on every call, both in the order given.

    `graph` is the captured graph after all passes, with the same sources. `floor_us` is the whole model's.
    `passes` names the optional passes that changed the graph.

    `waits` is the multi-stream schedule. A step starts when the one before it has ended, unless `waits` names
    the steps that it follows instead. With none, it may start at the start of the call.
    """

    target: Target
    choices: PassOptions
    passes: tuple[str, ...] = ()
    floor_us: float
    packing: tuple[FusedStep, ...]
    steps: tuple[FusedStep, ...]
    waits: dict[str, tuple[str, ...]] = {}
    buffers: dict[str, Buffer]
    storages: dict[str, Storage]
    graph: Graph

    @cached_property
    def by_name(self) -> Mapping[str, FusedStep]:
        return {step.name: step for step in (*self.packing, *self.steps)}

    @cached_property
    def by_source(self) -> Mapping[str, FusedStep]:
        """For each source file, the first step that uses it."""
        first: dict[str, FusedStep] = {}
        for step in self.by_name.values():
            first.setdefault(step.source, step)
        return first

    @cached_property
    def assembled(self) -> set[str]:
        """The concatenations that no step writes, since their parts are written into them."""
        written = {name for step in self.by_name.values() for name in step.writes}
        return {name for name in self.buffers if name not in written and not is_source(self.graph[name])}

    def heavy_op(self, step: FusedStep) -> Node | None:
        """The op that `step` is built around, unless it is a generic loop nest."""
        return next((self.graph[name] for name in step.nodes if is_heavy_op(self.graph[name])), None)

    def is_weight(self, value: str) -> bool:
        """Whether the buffer of `value` may be read at any time, even before earlier kernels have ended.

        That excludes a live weight, which the caller's last kernel may still be writing.
        """
        storage = self.buffers[value].storage
        if self.storages[storage].kind != "weight":
            return self.storages[storage].kind == "packed"
        op = self.graph[storage].op
        return isinstance(op, ops.Weight) and not op.live

    def dag(self) -> nx.DiGraph[str]:
        """The steps by name, with an edge from the writer of each value to its readers."""
        import networkx as nx  # Slow to import, and verifying needs none of it.

        dag: nx.DiGraph[str] = nx.DiGraph()
        dag.add_nodes_from(self.by_name)
        writers = {value: step.name for step in self.by_name.values() for value in step.writes}
        for step in self.by_name.values():
            values = reach(self.graph, step.reads, lambda x: x not in self.assembled)[1]
            dag.add_edges_from((writers[value], step.name) for value in values if value in writers)
        return dag

    def waits_of(self, position: int) -> tuple[str, ...]:
        """The steps that the step of a call at `position` follows directly."""
        previous = (self.steps[position - 1].name,) if position else ()
        return self.waits.get(self.steps[position].name, previous)

    def fields(self) -> dict[str, Any]:
        """The fields by name, without the cached properties that `model_copy` would carry along."""
        return {name: getattr(self, name) for name in type(self).model_fields}

    def replace(self, **fields: object) -> Self:
        """A copy with other `fields`, validated like any other."""
        return self.model_validate(self.fields() | fields)


class Plan(FusedPlan):
    """Every choice for a model: its steps, their kernels, their streams and the place of every tensor.

    Code is generated from this alone. One that contradicts itself cannot be made or read.
    """

    packing: tuple[Step, ...]
    steps: tuple[Step, ...]

    if TYPE_CHECKING:

        @cached_property
        def by_name(self) -> Mapping[str, Step]: ...

        @cached_property
        def by_source(self) -> Mapping[str, Step]: ...

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: object) -> object:
        return upgrade_plan(stored)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if fault := next(plan_faults(self), None):
            raise ValueError(fault)
        return self
