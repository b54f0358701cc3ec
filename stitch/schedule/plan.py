"""The Plan: which steps run, what each computes, and where every tensor lives."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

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

GridAxis = Literal["rows", "cols", "none"]
# A window along one dimension: its size, its stride and the padding before it.
SlidingWindow = tuple[int, int, int]
StorageKind = Literal["input", "draw", "output", "weight", "state", "packed", "arena"]


class Frozen(BaseModel):
    """An immutable record, which refuses fields that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid")


def _is_unset(value: object) -> bool:
    return not value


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

    Values share a storage when one updates the other in place, is a part of the other, or reuses an output.
    """

    storage: str
    strides: tuple[Size, ...]
    offset: Size = 0


class IterationSpace(Frozen):
    """The `rows` by `cols` grid that a step's generated code runs over.

    `indices` gives, in terms of `_row` and `_col`, the element that each result computes at a point. For a
    reduction or a scatter, that is the element that it takes in.
    """

    rows: Size
    cols: Size
    indices: dict[str, tuple[Size, ...]]


class LoopNest(IterationSpace):
    """The grid of a step without a heavy op. Reductions run over the columns."""

    kind: Literal["loop_nest"] = "loop_nest"
    # The direction in which neighbouring points are neighbours in memory, if either.
    contiguous: GridAxis


class GemmEpilogue(IterationSpace):
    """The grid of the pointwise work on a GEMM's or a convolution's output, which has the same rows.

    fusion/epilogue.py has examples.
    """

    kind: Literal["gemm_epilogue"] = "gemm_epilogue"
    # The first of the grid's columns that each result covers, and the one after its last.
    column_ranges: dict[str, tuple[Size, Size]]
    # How many of the output's columns make one of the grid's.
    column_ratio: int = 1
    # All that a point reads lies in one aligned group of this many of the output's columns.
    column_window: int = 1
    # Whether the grid overhangs a result. Then each point reads only its own column.
    cropped: bool = False


class PooledEpilogue(IterationSpace):
    """The grid of a direct convolution's one pooled result. Each point computes a finished element."""

    kind: Literal["pooled_epilogue"] = "pooled_epilogue"
    # For the images and each spatial dimension: the result's dimension, if it has one, and the window.
    pooling: tuple[tuple[int | None, SlidingWindow], ...]
    # 1 if a point reads only its own filter, and otherwise the number of filters.
    column_window: int = 1

    column_ratio: ClassVar[int] = 1
    cropped: ClassVar[bool] = False

    @property
    def column_ranges(self) -> dict[str, tuple[Size, Size]]:
        return dict.fromkeys(self.indices, (0, self.cols))


Epilogue = GemmEpilogue | PooledEpilogue
Domain = Annotated[LoopNest | Epilogue, Field(discriminator="kind")]


class FusedStep(Frozen):
    """Computes the values `writes` from the values `reads` through `nodes`, all named as in the plan's graph.

    Its code gets the buffers of `reads`, then of `writes`, and is the file `src/steps/<source>.cu`.
    Steps that differ only in their buffers share a source. Costs are at the example sizes.

    A merged step names the generator's steps that it replaces as its `members`. If it has a `packer`, that
    packing step writes its last read, in a format that only their file knows.
    """

    name: str
    source: str
    nodes: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    # Other heavy ops than GEMMs and convolutions have none.
    domain: Domain | None = None
    workspace: str | None = None
    members: tuple[str, ...] = Field(default=(), exclude_if=_is_unset)
    packer: str = Field(default="", exclude_if=_is_unset)
    flops: int
    bytes: int
    floor_us: float

    @property
    def loop_nest(self) -> LoopNest:
        assert isinstance(self.domain, LoopNest), f"{self.name} has a heavy op"
        return self.domain

    @property
    def epilogue(self) -> Epilogue:
        assert isinstance(self.domain, Epilogue), f"{self.name} has neither a GEMM nor a convolution"
        return self.domain


class StepVariant(Frozen):
    """The strategy for one range of a step's dynamic size, such as a GEMM's rows, which ends at `up_to`."""

    up_to: int
    strategy: Strategy


class Step(FusedStep):
    """A fused step with its kernel.

    `strategy.at_example` runs at the example sizes. If others run elsewhere, `variants` has all, ascending.
    """

    strategy: Strategy
    variants: tuple[StepVariant, ...] = ()
    reason: str


# The switches in plans, tunings and reports of format 1, and the passes that each stood for.
_RELEASED_SWITCHES = {
    "merge_projections": ("merge_projections",),
    "algebra": ("slice_pushdown", "concat_moments", "pool_first", "fold_affine", "cheaper_functions"),
    "direct_convolutions": ("direct_convolutions",),
    "fuse_chains": ("b2b_gemm",),
    "fuse_norms": ("rmsnorm_gemm",),
}


class Merge(Frozen):
    """The `groups` of the generator's steps that one written file replaces, each with one step.

    `packing` identifies the code that fills the `packed_bytes`, so that no other format shares their key.
    """

    groups: tuple[tuple[str, ...], ...]
    workspace: Size = 0
    packed_bytes: int = 0
    packing: str = ""


class PassOptions(Frozen):
    """The options that shape a whole plan. A replan changes one of them.

    `disabled` names the passes that do not run. Nodes in one of the `groups` share a step where they can,
    and nodes in different ones never do. `merges` name steps of the plan that the other options give.
    """

    disabled: tuple[str, ...] = ()
    fuse_epilogues: bool = True
    groups: tuple[tuple[str, ...], ...] = ()
    merges: tuple[Merge, ...] = Field(default=(), exclude_if=_is_unset)

    def without(self, *passes: str) -> PassOptions:
        return PassOptions.model_validate(dict(self) | {"disabled": (*self.disabled, *passes)})

    def with_merges(self, *merges: Merge) -> PassOptions:
        """These options with no other merges than `merges`."""
        return self.model_copy(update={"merges": merges})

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
    def eliminated_concats(self) -> set[str]:
        """The concatenations that no step writes, since their parts are written into them."""
        written = {name for step in self.by_name.values() for name in step.writes}
        return {name for name in self.buffers if name not in written and not is_source(self.graph[name])}

    @cached_property
    def packers(self) -> set[str]:
        """The packing steps of merged steps. The graph does not say what they write."""
        return {step.packer for step in self.steps if step.packer}

    def heavy_op(self, step: FusedStep) -> Node | None:
        """The op that `step` is built around, unless it is a generic loop nest or a merged step."""
        if step.members:
            return None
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
            values = reach(self.graph, step.reads, lambda x: x not in self.eliminated_concats)[1]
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
