"""The interface of a kernel, and how one is registered."""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar, cast, final

from stitch.codegen.step_struct import Body
from stitch.errors import UsageError
from stitch.ir.symbolic.expr import Size
from stitch.ir.types import DType
from stitch.kernels.problem import KernelProblem
from stitch.schedule.operands import Operand
from stitch.schedule.plan import FusedPlan, FusedStep, StepVariant
from stitch.schedule.strategy import REGISTERED, KernelConfig
from stitch.target.architectures import Feature

P = TypeVar("P", bound=KernelProblem)


class Priority(Enum):
    """Where a candidate stands among a step's, for the cases in which a rule knows better than the estimates.

    The order is `FIRST`, the best three of `RANKED`, `EARLY`, the rest of `RANKED`, and `LATE`. `RANKED`
    candidates are sorted by their estimates, and the others keep the order that their kernel gave them.
    """

    FIRST = auto()
    RANKED = auto()
    EARLY = auto()
    LATE = auto()


@dataclass(frozen=True)
class KernelCandidate:
    """A strategy worth timing, with the bottleneck that it `helps` with and `why`.

    A kernel's candidates differ in `variety` where they work so differently that the estimates may well have
    them in the wrong order. The best of each variety is timed early.
    """

    strategy: "Kernel[Any]"
    helps: Literal["memory", "compute", "latency"]
    why: str
    priority: Priority = Priority.RANKED
    variety: Hashable = None


class Kernel(KernelConfig, Generic[P]):
    """A way to run a step. The class is a kernel, its fields are settings, and an instance is a strategy.

    A subclass gives `name` a default, sets `problem_type` and `header`, and writes `candidates` and `emit`.
    All the rest has defaults. docs/kernels.md has an example.
    """

    problem_type: ClassVar[type[KernelProblem]]
    # A name under `stitch/cuda/stitch/`, or the path of any other file, which is copied into the source.
    header: ClassVar[str | Path]
    features: ClassVar[tuple[Feature, ...]] = ()
    dtypes: ClassVar[Collection[DType]] = frozenset(DType)
    # What `emit` adds to the body, which is otherwise named after the model's tensors and sizes.
    member_names: ClassVar[tuple[str, ...]] = ()
    # False where the source comes from elsewhere, and `emit` cannot give it.
    is_generated: ClassVar[bool] = True
    # True where a strategy is made of other kernels' strategies. Only the tuner makes those.
    is_composite: ClassVar[bool] = False

    @classmethod
    def supports(cls, problem: P) -> bool:
        """Whether the kernel can run `problem` at all. An override adds its own limits to these."""
        return problem.target.has(*cls.features) and all(map(cls.takes, problem.operands))

    @classmethod
    def takes(cls, operand: Operand) -> bool:
        """Whether the kernel can read `operand`. One that handles packing, scales or an index says so."""
        return operand.is_plain and operand.dtype in cls.dtypes

    @classmethod
    @abstractmethod
    def candidates(cls, problem: P) -> Iterable[KernelCandidate]:
        """The settings worth timing for a problem that the kernel supports."""

    def estimate(self, problem: P) -> float:
        """Seconds at the example sizes. Without a model of its own, a kernel takes the floor and a launch."""
        return 1e-6 * problem.step.floor_us + problem.target.calibration.launch.kernel_seconds

    def workspace(self, problem: P) -> Size:
        """The bytes of scratch memory that a launch needs, as a function of the dynamic sizes."""
        return 0

    @abstractmethod
    def emit(self, problem: P, body: Body) -> str:
        """The step's source file, from `body.source`."""

    def reason(self, problem: P) -> str:
        """What the step does and in how many kernels, for the plan and the report."""
        return f"{problem.fused or 'a copy'} in one kernel"

    def variants(self, problem: P) -> tuple[StepVariant, ...]:
        """The strategy for each range of a dynamic size, if this one does not serve them all."""
        return ()

    @final
    def variants_in(self, plan: FusedPlan, step: FusedStep) -> tuple[StepVariant, ...]:
        problem = self.problem_type.of(plan, step)
        return self.variants(cast(P, problem)) if problem else ()

    def preferred(self, problem: P) -> Self:
        """The settings to try before these where these have the best estimate, for what the model misses."""
        return self

    @classmethod
    def safest(cls, problem: P) -> Self | None:
        """The settings to fall back on when others fail. One kernel gives them for each problem."""
        return None


K = TypeVar("K", bound=type[Kernel[Any]])


def register(kernel: K) -> K:
    """A class decorator, after which the planner considers `kernel` and stored plans may name it."""
    config: type[KernelConfig] = kernel
    name = config.model_fields["name"].default
    if not isinstance(name, str):
        raise UsageError(f"{kernel.__name__} has no name.", 'Give it a field such as `name: str = "mine"`.')
    if (other := REGISTERED.setdefault(name, kernel)) is not kernel:
        raise UsageError(f"{other.__name__} is already registered as {name!r}.", "Choose another name.")
    return kernel
