"""Traces each distinct call of a torch function once, and copies its nodes for every later one.

The model's own Python still runs in full. What is saved is the shape inference behind each op, which takes
milliseconds when sizes are symbolic.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves

from stitch.frontend.program.state import memory_of
from stitch.frontend.tracing.keys import key_of, layout_of
from stitch.frontend.tracing.layers import is_plain_op, is_size, memory_written

_METADATA = frozenset(
    {
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "layout", "ndim")),
        Tensor.untyped_storage,
    }
)


@dataclass(frozen=True)
class _Call:
    """What one call added to the trace. `results` are nodes, each with the operand that it is, if any."""

    operands: list[fx.Node]
    memories: list[object]
    ops: list[fx.Node]
    results: list[tuple[fx.Node, int | None]]
    container: type | None


class Memoized(TorchFunctionMode):
    """Remembers the calls that change nothing in place, by their function and their operands' layouts.

    Enter it before the modes that watch or rewrite calls, so that they see every one.
    """

    def __init__(self) -> None:
        super().__init__()
        self._mode: Any = proxy_tensor.get_proxy_mode()
        self._calls: dict[Hashable, _Call | None] = {}
        self._stack_traces: dict[Hashable, str] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in _METADATA and type(args[0]) is FakeTensor:
            # Most calls are these, and export's own modes have nothing to do with them.
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        if not _is_torch_function(func) or not self._is_plain_trace():
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            arguments, operands = _arguments_key((args, kwargs))
            key = (func, torch.get_default_dtype(), arguments)
            nodes = [node for x in operands if (node := self._node_of(x))]
            is_traced = bool(operands) and len(nodes) == len(operands)
            if is_traced and (known := self._calls.get(key)):
                return self._repeat(known, operands, nodes)
        trace = self._mode.tracer.graph.nodes
        last = next(iter(reversed(trace)))
        result = func(*args, **kwargs)
        if is_traced and key not in self._calls:
            added = [*takewhile(lambda node: node is not last, reversed(trace))][::-1]
            with torch._C.DisableTorchFunction():
                self._calls[key] = self._record(operands, nodes, added, result)
        return result

    def _is_plain_trace(self) -> bool:
        if (
            torch.is_grad_enabled()
            or torch.is_inference_mode_enabled()
            or torch._C._is_any_autocast_enabled()
        ):
            return False
        return proxy_tensor.get_proxy_mode() is self._mode

    def _node_of(self, x: Any) -> fx.Node | None:
        """A traced tensor's node. None for a constant too, since ops on that look at its values."""
        if not _is_plain_fake(x) or x.constant is not None:
            return None
        slot: Any = proxy_tensor.get_proxy_slot(x, self._mode.tracer, None)
        return slot.proxy.node if slot and slot.constant is None else None

    def _record(
        self, operands: list[Tensor], nodes: list[fx.Node], added: list[fx.Node], result: Any
    ) -> _Call | None:
        """The call that turned `operands` into `result`, if its nodes can be copied."""
        container = type(result) if type(result) in (tuple, list) else None
        ops = [node for node in added if not is_size(node)]
        results = []
        for x in result if container else [result]:
            node, same = self._node_of(x), _position(x, operands)
            if node is None or node not in ops or (same is None and x.requires_grad):
                return None
            results.append((node, same))
        if not ops or not all(is_plain_op(op) and not memory_written(op) for op in ops):
            return None
        if not all(x in nodes or x in ops or is_size(x) for op in ops for x in op.all_input_nodes):
            return None
        values = tree_leaves([op.meta.get("val") for op in ops])
        # A size that depends on the data is another one each time.
        if not all(map(_is_plain_fake, values)) or has_free_unbacked_symbols(values):
            return None
        # A view is made again with `as_strided`, which keeps the dtype.
        dtypes = {(memory_of(x), x.dtype) for x in (*operands, *values)}
        is_uniform = len(dtypes) == len({memory for memory, _ in dtypes})
        return _Call(nodes, [*map(memory_of, operands)], ops, results, container) if is_uniform else None

    def _repeat(self, call: _Call, operands: list[Any], nodes: list[fx.Node]) -> Any:
        tracer, fake_mode = self._mode.tracer, operands[0].fake_mode
        copies = dict(zip(call.operands, nodes, strict=True))
        bases = dict(zip(call.memories, operands, strict=True))

        def like(value: Any) -> Any:
            """A new tensor with the layout of `value`, in the memory that corresponds to its own."""
            if not isinstance(value, FakeTensor):
                return type(value)(map(like, value))
            if (memory := memory_of(value)) not in bases:
                bases[memory] = torch.empty_strided(
                    value.shape, value.stride(), dtype=value.dtype, device="meta"
                )
            view = bases[memory].as_strided(value.shape, value.stride(), value.storage_offset())
            return FakeTensor(fake_mode, view, value.fake_device)

        with proxy_tensor.disable_proxy_modes_tracing(), in_kernel_invocation_manager(fake_mode):
            values = {op: like(op.meta["val"]) for op in call.ops}
            # A node's value is a snapshot, which `t_()` on the result must leave alone.
            results = [like(op.meta["val"]) if same is None else operands[same] for op, same in call.results]
        for op, value in values.items():
            copies[op] = self._add_node(
                op.target, *fx.map_arg((op.args, op.kwargs), lambda x: copies.get(x, x))
            )
            copies[op].meta["val"] = value
        # Their sizes are the first call's own objects, which the tracer knows.
        for x, (op, _) in zip(results, call.results, strict=True):
            proxy_tensor.set_proxy_slot(x, tracer, proxy_tensor._ProxyTensor(tracer.proxy(copies[op]), None))
        return call.container(results) if call.container else results[0]

    def _add_node(self, target: Any, args: Any, kwargs: Any) -> fx.Node:
        """Formats a stack trace once, which takes longer than all the rest."""
        tracer = self._mode.tracer
        place = tuple((id(frame.f_code), frame.f_lasti) for frame in _frames())
        known, records = self._stack_traces.get(place), tracer.record_stack_traces
        tracer.record_stack_traces = records and known is None
        try:
            node: fx.Node = tracer.create_node("call_function", target, args, kwargs)
        finally:
            tracer.record_stack_traces = records
        node.stack_trace = self._stack_traces.setdefault(place, node.stack_trace or "")
        return node


def _arguments_key(arguments: object) -> tuple[Hashable, list[Tensor]]:
    """A key that also tells which tensors are one, or share memory, and the distinct tensors."""
    operands: list[Tensor] = []
    memories: list[object] = []

    def describe(x: Tensor) -> Hashable:
        is_plain = _is_plain_fake(x)
        if (position := _position(x, operands)) is None:
            position = len(operands)
            operands.append(x)
            memories.append(memory_of(x) if is_plain else None)
        return is_plain and (position, memories.index(memories[position]), x.requires_grad, layout_of(x))

    return key_of(arguments, describe), operands


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _position(x: object, tensors: Sequence[Tensor]) -> int | None:
    return next((at for at, other in enumerate(tensors) if other is x), None)


def _is_plain_fake(x: Any) -> bool:
    return type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested and not x.is_complex()


@cache
def _is_torch_function(func: Any) -> bool:
    """Whether it is an op that PyTorch defines. A model's own could depend on more than its arguments."""
    name = resolve_name(func)
    return name is not None and not name.endswith(".__get__")
