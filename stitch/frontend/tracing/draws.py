"""Every random op as a formula over uniform and normal draws.

Capture traces the formulas, which leaves each draw as a hidden input of the graph. `replaying` puts the same
formulas under eager code, fed with given draws, so that the two can be compared element by element.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from stitch.errors import InconclusiveError, ProgramError
from stitch.frontend.blame import origin_of_call, pointing_at
from stitch.frontend.tracing.eager_mode import EagerMode
from stitch.frontend.tracing.settings import without_cudnn

aten = torch.ops.aten

# (distribution, shape, dtype, device) to a tensor of standard draws.
Draw = Callable[[str, Sequence[Any], torch.dtype, Any], Tensor]


def _uniform_like(draw: Draw, x: Tensor) -> Tensor:
    return draw("uniform", x.shape, torch.float32, x.device)


def _factory(distribution: str, draw: Draw, size: Any, **options: Any) -> Tensor:
    return draw(distribution, size, options.get("dtype") or torch.get_default_dtype(), options.get("device"))


def _like(distribution: str, draw: Draw, x: Tensor, **options: Any) -> Tensor:
    return draw(distribution, x.shape, options.get("dtype") or x.dtype, options.get("device") or x.device)


def _dropout(draw: Draw, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Matches eager dropout on a CPU, which calls `bernoulli_(1 - p)` unless `p` is 0 or 1."""
    if train is False or p in (0, 1):
        is_kept = train is False or p == 0
        return x * float(is_kept), torch.full_like(x, is_kept, dtype=torch.bool)
    kept = _uniform_like(draw, x) < 1 - p
    return x * kept * (1 / (1 - p)), kept


def _bernoulli(draw: Draw, x: Tensor, p: Tensor | float = 0.5, **_: Any) -> Tensor:
    return (_uniform_like(draw, x) < p).to(x.dtype)


def _uniform(draw: Draw, x: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    return _like("uniform", draw, x) * (high - low) + low


def _normal_like(draw: Draw, x: Tensor, mean: float = 0.0, std: float = 1.0, **_: Any) -> Tensor:
    return _like("normal", draw, x) * std + mean


def _normal(draw: Draw, mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return _factory("normal", draw, size, **options) * std + mean
    like = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))[0]
    return _like("normal", draw, like) * std + mean


def _exponential(draw: Draw, x: Tensor, lambd: float = 1.0, **_: Any) -> Tensor:
    # Never zero, since callers take its logarithm.
    return (-torch.log1p(-_uniform_like(draw, x).clamp(min=2**-25)) / lambd).to(x.dtype)


def _log_normal(draw: Draw, x: Tensor, mean: float = 1.0, std: float = 2.0, **_: Any) -> Tensor:
    return _normal_like(draw, x, mean, std).exp()


def _cauchy(draw: Draw, x: Tensor, median: float = 0.0, sigma: float = 1.0, **_: Any) -> Tensor:
    return (torch.tan(math.pi * (_uniform_like(draw, x) - 0.5)) * sigma + median).to(x.dtype)


def _geometric(draw: Draw, x: Tensor, p: float, **_: Any) -> Tensor:
    return _exponential(draw, x.float(), -math.log1p(-p)).ceil().to(x.dtype)


def _randint(draw: Draw, *arguments: Any, **options: Any) -> Tensor:
    size, low, high = arguments[-1], *(0, *arguments)[-3:-1]
    fractions = draw("uniform", size, torch.float64, options.get("device"))
    return ((fractions * (high - low)).floor() + low).to(options.get("dtype") or torch.int64)


def _randint_like(draw: Draw, x: Tensor, *ends: Any, **options: Any) -> Tensor:
    return _randint(draw, *ends, x.shape, dtype=options.get("dtype") or x.dtype, device=x.device)


def _randperm(draw: Draw, count: int, **options: Any) -> Tensor:
    keys = draw("uniform", [count], torch.float64, options.get("device"))
    return keys.sort(stable=True).indices.to(options.get("dtype") or torch.int64)


def _multinomial(draw: Draw, weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    """A race of exponential clocks: each category wins in proportion to its weight."""
    weights = weights.float()
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights / _exponential(draw, weights)
    return speeds.argmax(-1) if replacement else speeds.topk(count).indices


def _overloads(*packets: Any) -> list[Any]:
    found = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    return [op for op in found if not any(argument.is_out for argument in op._schema.arguments)]


_FORMULAS: dict[Any, Callable[..., Any]] = {
    op: formula
    for packets, formula in [
        ([aten.rand], partial(_factory, "uniform")),
        ([aten.randn], partial(_factory, "normal")),
        ([aten.rand_like], partial(_like, "uniform")),
        ([aten.randn_like], partial(_like, "normal")),
        ([aten.native_dropout], _dropout),
        ([aten.bernoulli, aten.bernoulli_], _bernoulli),
        ([aten.uniform, aten.uniform_], _uniform),
        ([aten.normal_functional, aten.normal_], _normal_like),
        ([aten.normal], _normal),
        ([aten.exponential, aten.exponential_], _exponential),
        ([aten.log_normal, aten.log_normal_], _log_normal),
        ([aten.cauchy, aten.cauchy_], _cauchy),
        ([aten.geometric, aten.geometric_], _geometric),
        ([aten.randint], _randint),
        ([aten.randint_like], _randint_like),
        ([aten.randperm], _randperm),
        ([aten.multinomial], _multinomial),
    ]
    for op in _overloads(*packets)
} | {aten.bernoulli.default: lambda draw, x, **_: _bernoulli(draw, x, x)}  # type: ignore[assignment]


def random_decompositions() -> dict[Any, Callable[..., Any]]:
    """Leaves `aten.rand` and `aten.randn` as the only random ops."""
    primitives = {"uniform": aten.rand.default, "normal": aten.randn.default}

    def draw(distribution: str, shape: Sequence[Any], dtype: torch.dtype, device: Any) -> Tensor:
        return primitives[distribution](shape, dtype=dtype, device=device)

    functional = [op for op in _FORMULAS if not op._schema.is_mutable and op not in primitives.values()]
    return {op: partial(_FORMULAS[op], draw) for op in functional}


@contextmanager
def replaying(draws: Iterable[Tensor], *, cudnn: bool = True) -> Iterator[None]:
    """Feeds `draws`, in order, to the random ops that run inside.

    Fused attention, and cuDNN's recurrent layers, draw inside their kernels. So attention runs unfused, and a
    caller whose recurrent layers have dropout turns `cudnn` off.
    """
    with nullcontext() if cudnn else without_cudnn(), sdpa_kernel(SDPBackend.MATH), _Replay(iter(draws)):
        yield


class DefaultGeneratorOnly(TorchFunctionMode):
    """Refuses any generator but PyTorch's default one, which is what a build draws from."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        defaults = (torch.default_generator, *torch.cuda.default_generators)
        given = (*args, *(kwargs or {}).values())
        if any(isinstance(x, torch.Generator) and x not in defaults for x in given):
            raise ProgramError(
                "The model draws from a generator of its own, which a build cannot follow."
                + pointing_at(origin_of_call()),
                "Leave out `generator=` and seed with torch.manual_seed, or pass the noise in as an input.",
            )
        rest = {name: x for name, x in (kwargs or {}).items() if not isinstance(x, torch.Generator)}
        return func(*args, **rest)


class _Replay(EagerMode):
    """The dispatch mode behind `replaying`."""

    def __init__(self, draws: Iterator[Tensor]) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func not in _FORMULAS:
            return func(*args, **(kwargs or {}))
        result = _FORMULAS[func](self._next, *args, **(kwargs or {}))
        return args[0].copy_(result) if func._schema.is_mutable else result

    def _next(self, distribution: str, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
        given = next(self._draws, None)
        if given is None or given.numel() != torch.Size(shape).numel():
            raise InconclusiveError(
                f"A {distribution} draw of shape {list(shape)} is not among those of the captured model.",
                "Make the same random calls, in the same order, on every call.",
            )
        return given.reshape(shape).to(device=device or "cpu", dtype=dtype, copy=True)
