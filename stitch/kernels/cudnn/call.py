"""What the cuDNN kernels share: their candidates, and the body that `cudnn/call.cuh` asks for."""

from collections.abc import Sequence

from stitch.codegen.cpp import indent, storage_type
from stitch.codegen.step_struct import Body
from stitch.ir.layout import Strided
from stitch.ir.symbolic.expr import Size, dot
from stitch.ir.types import DType
from stitch.kernels.kernel import Kernel, KernelCandidate, P, Priority
from stitch.toolchain.find import find_cudnn

LIBRARY_WORKSPACE = 32 * 2**20
_MAX_ELEMENTS = 2**31


class CudnnKernel(Kernel[P]):
    """cuDNN, with the `algorithm`-th of its suggestions. No plan starts with it: only tuning chooses it."""

    name: str = "cudnn"
    algorithm: int = 0

    member_names = ("problem", "addresses", "cudnn")

    @classmethod
    def suggestions(cls, priorities: Sequence[Priority]) -> list[KernelCandidate]:
        """A candidate for each of the library's first suggestions, or none where it is not installed."""
        return [
            KernelCandidate(cls(algorithm=rank), "compute", f"cuDNN's suggestion number {rank + 1}", priority)
            for rank, priority in enumerate(priorities if find_cudnn() else ())
        ]

    def workspace(self, problem: P) -> Size:
        return LIBRARY_WORKSPACE

    @classmethod
    def can_describe(cls, problem: P, tensors: Sequence[Strided]) -> bool:
        """Whether at every size the tensors have elements, and the library's indices reach them."""
        bounds = problem.graph.bounds
        return all(
            all(bounds.at_most(1, extent) for extent in x.shape)
            and bounds.interval(dot((extent - 1 for extent in x.shape), x.strides))[1] < _MAX_ELEMENTS
            for x in tensors
        )


def call_members(
    body: Body, operation: str, dtype: DType, tensors: Sequence[Strided], settings: Sequence[str]
) -> list[str]:
    """`settings` are fields of a `cudnn::Problem`. A tensor that the step does not store has no address."""
    described = [f"{{{braces(body, x.shape)}, {braces(body, x.strides)}}}," for x in tensors]
    addresses = ", ".join(body.address(x) for x in tensors if x.base in body.pointers)
    fields = [
        f".operation = cudnn::Operation::k{operation},",
        f".type = cudnn::kTypeOf<Element>, .rank = {len(tensors[0].shape)},",
        ".tensors = {",
        *indent(described),
        "},",
        f"{', '.join(settings)},",
    ]
    return [
        f"using Element = {storage_type(dtype)};",
        "cudnn::Problem problem() const {",
        *indent(["return {", *indent(fields), "};"]),
        "}",
        f"cudnn::Addresses addresses() const {{ return {{{{{addresses}}}, nullptr}}; }}",
    ]


def braces(body: Body, sizes: Sequence[Size]) -> str:
    return f"{{{', '.join(map(body.size, sizes))}}}"
