"""Keeps ops that have no lowering as `Foreign` nodes, for PyTorch to run or a language model to write.

A value that the IR cannot hold, such as one whose size depends on the data, is left open.
It becomes part of the code of each later op that closes it, so `x[mask].sum()` is one node.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from stitch.frontend.lowering import UnsupportedError
from stitch.frontend.lowering.complex_numbers import is_complex
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.reference import foreign

aten = torch.ops.aten


def can_be_foreign(call: fx.Node) -> bool:
    is_on_numbers = not isinstance(call.target, torch._ops.OperatorBase) and (
        getattr(call.target, "__name__", "") in foreign.ON_NUMBERS
    )
    return is_on_numbers or foreign.is_allowed(call.target)


def foreign_op(call: fx.Node, lowered: Mapping[fx.Node, Any]) -> tuple[ops.Foreign, list[Node]]:
    """The op that computes `call` from values in `lowered`, and its operands."""
    writer = _Writer(lowered)
    last = writer.expression(call)
    if is_complex(call.meta.get("val")):
        last = f"aten.view_as_real.default(aten.resolve_conj.default({last}))"
    code = "; ".join([*writer.statements, last])
    return ops.Foreign(writer.first_op, code), writer.operands


class _Writer:
    """Writes an FX node as code, such as `t0 = aten.nonzero.default(x0); aten.sum.default(t0)`."""

    def __init__(self, lowered: Mapping[fx.Node, Any]) -> None:
        self.lowered = lowered
        self.names: dict[fx.Node, str] = {}
        self.operands: list[Node] = []
        self.statements: list[str] = []
        self.first_op = ""

    def expression(self, call: fx.Node) -> str:
        if not can_be_foreign(call):
            raise UnsupportedError()
        # An operand is dense here, and may have had other strides when it was traced.
        target: Any = aten.reshape.default if call.target is aten.view.default else call.target
        arguments = [self._argument(argument) for argument in call.args]
        named = [f"{name}={self._argument(argument)}" for name, argument in call.kwargs.items()]
        if not isinstance(target, torch._ops.OpOverload):
            return f"{target.__name__}({', '.join(arguments)})"
        if not self.first_op and target.overloadpacket is not aten.sym_size:
            self.first_op = target.overloadpacket.__name__.strip("_")
        parameters = zip(target._schema.arguments[1:], arguments[1:], strict=False)
        named[:0] = [f"{parameter.name}={text}" for parameter, text in parameters]
        return f"{target}({', '.join([*arguments[:1], *named])})"

    def _argument(self, given: object) -> str:
        match given:
            case fx.Node():
                return self.names.get(given) or self._name(given)
            case list() | tuple():
                return f"[{', '.join(map(self._argument, given))}]"
            case torch.device():
                return "device"
            case complex():
                return f"complex({given.real!r}, {given.imag!r})"
            case None | bool() | int() | float() | str():
                return repr(given)
            case torch.dtype() | torch.layout() | torch.memory_format():
                return str(given)
        raise UnsupportedError(f"with a {type(given).__name__} as an argument")

    def _name(self, call: fx.Node) -> str:
        if isinstance(node := self.lowered.get(call), Node):
            name, is_pair = f"x{len(self.operands)}", is_complex(call.meta.get("val"))
            self.names[call] = f"aten.view_as_complex.default({name})" if is_pair else name
            self.operands.append(node)
        else:
            expression = self.expression(call)
            self.names[call] = f"t{len(self.statements)}"
            self.statements.append(f"{self.names[call]} = {expression}")
        return self.names[call]
