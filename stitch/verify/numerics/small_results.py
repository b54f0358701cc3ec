"""Brings a model's many small results, such as running statistics, to the host in a few transfers.

Judging one takes a hundred tiny kernels and several waits, and on a shared GPU a wait costs a time slice.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from stitch.reference.chunked import Result
from stitch.verify.numerics.oracle import ObservedCall

_MOST_ELEMENTS, _FEWEST_RESULTS = 1 << 13, 4


def on_host(call: ObservedCall, results: Mapping[str, str]) -> ObservedCall:
    """`call` with its small results on the host. `results` gives each label's node."""
    expected, got = call
    small = {label: name for label, name in results.items() if _is_small(expected.exact[name])}
    if len(small) < _FEWEST_RESULTS:
        return call
    names = dict.fromkeys(small.values())
    references = [
        x for name in names for x in (expected.exact[name], *(y.values for y in expected.samples[name]))
    ]
    copies = _host_copies([*(got[label] for label in small), *(x.whole() for x in references)])

    def moved(result: Result) -> Result:
        return Result.of(copies[id(result.whole())])

    exact = expected.exact | {name: moved(expected.exact[name]) for name in names}
    samples = expected.samples | {
        name: [replace(x, values=moved(x.values)) for x in expected.samples[name]] for name in names
    }
    got = {**got, **{label: copies[id(got[label])] for label in small}}
    return replace(expected, exact=exact, samples=samples), got


def _is_small(result: Result) -> bool:
    return not result.is_recomputed and result.numel() <= _MOST_ELEMENTS


def _host_copies(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """A copy of each tensor, by the `id` of the original."""
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor)
    copies: dict[int, Tensor] = {}
    for group in alike.values():
        pieces = torch.cat([x.flatten() for x in group]).cpu().split([x.numel() for x in group])
        copies |= {id(x): piece.view(x.shape) for x, piece in zip(group, pieces, strict=True)}
    return copies
