"""Requests like recent ones, without transformers' half a millisecond of checks before the first token."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from stitch.runtime.generation.request import Request, RequestReader

_MOST = 256
_PLAIN = (type(None), bool, int, float)


class RecentRequests:
    """Reads calls whose tokens the device chooses. One with known settings and no padding is not read again.

    Such a request's `processors` may be for another length: `sampling` stands for them.
    """

    def __init__(self, reader: RequestReader) -> None:
        self._reader = reader
        self._known: dict[str, Request] = {}

    def read(self, arguments: dict[str, Any]) -> Request:
        settings = dict(arguments)
        given = [settings.pop(name) for name in ("inputs", "input_ids") if name in settings]
        mask = settings.pop("attention_mask", None)
        if len(given) != 1 or "max_length" in settings or not all(map(_is_plain, settings.values())):
            return self._reader.read(arguments)
        (prompts,) = given
        # Each call tends to have a limit of its own.
        new_tokens = settings.get("max_new_tokens")
        if type(new_tokens) is int and new_tokens > 0:
            settings["max_new_tokens"] = "any"
        key = repr((len(prompts), settings, vars(self._reader.generation_config)))
        known = self._known.get(key)
        if known and _is_unpadded(prompts, mask, known):
            return _with_prompts(known, prompts, new_tokens or known.config.max_new_tokens)
        request = self._reader.read(arguments)
        is_general = request.config.max_new_tokens and len(request.prompts) == len(prompts)
        if is_general and request.sampling and not request.criteria and _is_unpadded(prompts, mask, request):
            if len(self._known) >= _MOST:
                self._known.clear()
            self._known[key] = request
        return request


def _is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (isinstance(value, list | tuple) and all(map(_is_plain, value)))


def _is_unpadded(prompts: Tensor, mask: Tensor | None, request: Request) -> bool:
    if mask is not None:
        return mask.shape == prompts.shape and bool(mask.numpy().all())
    pad = request.config.pad_token_id
    return pad is None or pad not in prompts.numpy()


def _with_prompts(known: Request, prompts: Tensor, new_tokens: int) -> Request:
    assert known.sampling is not None
    sampling, length = known.sampling, prompts.shape[1]
    if known.config.min_new_tokens is not None and sampling.min_length:
        sampling = sampling._replace(min_length=length + known.config.min_new_tokens)
    return replace(known, prompts=prompts, mask=None, max_length=length + new_tokens, sampling=sampling)
