"""Weights that are too large to hold beside their packed form. The judge sends each when it is needed."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stitch.runtime.deferred import WeightCache
from stitch.workers.channel import Channel


def streamed_weights(
    channel: Channel, layouts: Mapping[str, Mapping[str, Any]], draws: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The weights of these `layouts`. One with a window lies in one of the `draws`."""
    cache, weights = WeightCache(channel.device), {}
    for key, layout in layouts.items():
        like = torch.empty(layout["shape"], dtype=getattr(torch, layout["dtype"]), device="meta")
        if layout["window"]:
            number, start = layout["window"]
            weights[key] = draws[number][start : start + like.numel()].view(like.shape)
        else:
            weights[key] = cache.defer(like, partial(_request, channel, key))
    return weights


def _request(channel: Channel, key: str) -> Tensor:
    """Asks in place of a reply. The reply itself follows the judge's answer."""
    channel.send({"result": {"needs": key}})
    try:
        values: Tensor = channel.receive()["arguments"]["values"]
    except RuntimeError as error:
        # The judge is halfway through the weight, and would take a reply for nonsense from the candidate.
        raise SystemExit(f"{type(error).__name__}: {error}") from None
    return values
