"""Walks an exported program and lowers each op to IR."""

import contextlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from stitch.errors import ProgramError
from stitch.frontend.blame import origin_in_trace
from stitch.frontend.float_sizes import check_float_sizes
from stitch.frontend.foreign import can_be_foreign, foreign_op
from stitch.frontend.lowering import Lowering, UnsupportedError
from stitch.frontend.lowering.complex_numbers import as_operand, lowering_of
from stitch.frontend.names import RESERVED
from stitch.frontend.program.state import Held
from stitch.frontend.symbolic import DataDependentError, Symbols
from stitch.frontend.tracing.decompositions import is_assertion
from stitch.frontend.tracing.export import Exported
from stitch.frontend.tracing.guards import Doubt, find_doubts
from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Graph, Node, Origin, Precision
from stitch.ir.symbolic.expr import Expr, Shape
from stitch.ir.symbolic.index import axes
from stitch.ir.tensors import dtype_of
from stitch.ir.types import DType, Symbol, TensorType
from stitch.passes.canonical.dce import remove_dead_code

aten = torch.ops.aten

_OPTIONS = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "output_dtype"}
)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Beside pointwise ops, these can take a number that was read from a tensor.
_TAKE_ITEMS = (
    aten.select,
    aten.select_scatter,
    aten.full,
    aten.full_like,
    aten.fill,
    aten.scalar_tensor,
    aten.arange,
)
# A layer's main op takes the layer's own name: `q_proj`, not `q_proj_matmul`.
_MAIN_OPS = {"matmul": "Linear", "convolution": "Conv", "gather": "Embedding"}
_TRY_FALLBACK = "--allow-fallback leaves most such ops in PyTorch, and --llm asks a model to write them."
_NO_FALLBACK = 'A build cannot leave them in PyTorch, and torch.compile(model, backend="stitch") can.'


@dataclass(frozen=True)
class Translation:
    """A graph, and the doubts about it.

    `constants` holds the tensors that are in the graph and in no attribute of the model.
    """

    graph: Graph
    constants: dict[str, Tensor]
    doubts: list[Doubt]


def translate(
    exported: Exported,
    held: list[Held],
    shapes: Sequence[Shape],
    symbols: Sequence[Symbol],
    precision: Precision,
    allow_foreign: bool = False,
) -> Translation:
    traced_symbols = [replace(symbol, example=exported.sizes[symbol.name]) for symbol in symbols]
    translator = _Translator(exported, Lowering(traced_symbols, precision), allow_foreign)
    translator.add_sources(held, shapes)
    translator.add_ops()
    check_float_sizes(exported.as_written, translator.symbols)
    graph = translator.finish(symbols)
    constants = {
        n.op.key: translator.b.constants.get(n.op.key) for n in graph.weights if isinstance(n.op, ops.Weight)
    }
    doubts = find_doubts(translator.shape_env, translator.symbols.sizes, symbols) if symbols else []
    return Translation(graph, {key: value for key, value in constants.items() if value is not None}, doubts)


class _Translator:
    """One walk over an exported program: `add_sources`, `add_ops`, then `finish`.

    It goes on past an op that it cannot lower, so that one error lists them all.
    """

    def __init__(self, exported: Exported, b: Lowering, allow_foreign: bool) -> None:
        self.allow_foreign = allow_foreign
        self.exported = exported
        self.program = exported.program
        self.b = b
        self.symbols = Symbols(b.bounds)
        self.shape_env: Any = None
        self.values: dict[fx.Node, Any] = {}
        self.sources: dict[str, Node] = {}  # By the names that export gives to what is mutated.
        self.wishes: dict[str, str] = {}
        self.unsupported: dict[str, dict[str, None]] = {}
        # Results of foreign ops that the IR cannot hold, each with the complaint and the place to report.
        self.open: dict[fx.Node, tuple[str, str]] = {}

    def add_sources(self, held: list[Held], shapes: Sequence[Shape]) -> None:
        placeholders = {node.name: node for node in self.program.graph.find_nodes(op="placeholder")}
        specs = self.program.graph_signature.input_specs
        inputs = [placeholders[spec.arg.name] for spec in specs if spec.kind == InputKind.USER_INPUT]
        names = self.exported.signature.input_names()
        for position, (call, name, shape) in enumerate(zip(inputs, names, shapes, strict=True)):
            traced = call.meta["val"]
            self._bind_sizes(traced, shape, name)
            dtype = dtype_of(traced, f"The input {name}")
            self.values[call] = self.sources[call.name] = self._source(
                ops.Input(position), shape, dtype, name
            )
        for call, name, shape in zip(inputs, names, shapes, strict=True):
            self._check_sizes(call.meta["val"], shape, name)
        for entry in held:
            self._add_weight(entry)
        for spec in specs:
            call = placeholders[spec.arg.name]
            if spec.kind not in (InputKind.USER_INPUT, InputKind.TOKEN) and call.users:
                self.values[call] = self.sources.get(str(spec.target)) or self._constant(spec.target, call)

    def add_ops(self) -> None:
        for call in self.program.graph.nodes:
            has_effect = call.target is torch.ops.higher_order.with_effects
            if call.op != "call_function" or is_assertion(call.args[1] if has_effect else call.target):
                continue
            if call.target is operator.getitem and call.args[0] not in self.open:
                parts = self.values.get(call.args[0])
                self.values[call] = parts[call.args[1]] if parts else None
            elif not isinstance(call.meta.get("val"), (*_NUMBERS, int, float)) or _is_item(call):
                self._add_op(call)
        for result in self.program.graph.output_node().all_input_nodes:
            if result in self.open:
                self._complain(*self.open[result])
        if self.unsupported:
            lines = [f"\n  {what}{_some_places(list(places))}" for what, places in self.unsupported.items()]
            raise ProgramError(
                f"The model uses ops that stitch cannot compile:{''.join(lines)}",
                "Rewrite these with other PyTorch ops, or move them out of forward(). "
                + (_NO_FALLBACK if self.allow_foreign else _TRY_FALLBACK),
            )

    def finish(self, symbols: Sequence[Symbol]) -> Graph:
        calls: Any = self.program.graph.output_node().args[0]
        results: list[Any] = [self.values.get(call) for call in calls]
        outputs, mutations = [], {}
        for spec, value in zip(self.program.graph_signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(value)
            elif spec.target in self.sources:
                mutations[self.sources[spec.target].name] = value
            elif spec.kind != OutputKind.TOKEN:
                raise ProgramError(f"The model changes {spec.target} in place.", "Register it as a buffer.")
        count = len(self.exported.signature.output.paths())
        assigned = zip(self.exported.reassigned, outputs[count:], strict=True)
        # A complex attribute is no source. If the model read its old value, `_constant` has refused it.
        sources = ((self.sources.get(f"model.{slot.key}"), value) for slot, value in assigned)
        assignments = {source.name: value for source, value in sources if source}
        return self._tidy(self._with_state(outputs[:count], mutations, assignments), symbols)

    def _source(self, op: ops.Op, shape: Shape, dtype: DType, wish: str) -> Node:
        node = self.b.add(op, [], shape, dtype)
        self.wishes[node.name] = wish
        return node

    def _add_weight(self, entry: Held) -> None:
        if str(entry.tensor.dtype).removeprefix("torch.") not in list(DType):
            return  # If the model uses it, `_constant` says so.
        self.b.origin = Origin(entry.key.rpartition(".")[0])
        node = self._source(
            entry.as_weight, tuple(entry.tensor.shape), DType.of(entry.tensor.dtype), entry.key
        )
        self.sources |= {f"model.{slot.key}": node for slot in entry.slots}

    def _constant(self, target: Any, call: fx.Node) -> Node:
        value = self.program.constants.get(target, call.meta["val"])
        is_assigned = any(f"model.{slot.key}" == target for slot in self.exported.reassigned)
        if value.is_complex() and target in self.program.constants and not is_assigned:
            value = torch.view_as_real(value.resolve_conj()).clone()
        dtype_of(value, f"The tensor {target.removeprefix('model.')}")
        self.b.origin = Origin()
        node = self.b.constant(value)
        self.wishes[node.name] = "constant"
        return node

    def _bind_sizes(self, traced: Tensor, shape: Shape, name: str) -> None:
        for dim, (extent, size) in enumerate(zip(traced.shape, shape, strict=True)):
            if isinstance(extent, torch.SymInt) and extent.node.expr.free_symbols:
                self.shape_env = extent.node.shape_env
                self.symbols.sizes.setdefault(extent.node._expr, size)
            elif isinstance(size, Expr):
                raise ProgramError(
                    f"Dimension {dim} of {name} is dynamic ({size}), but the model fixes it at {extent}.",
                    "Make it static, or remove what fixes it: a weight or a reshape of that size, "
                    "a loop over it, or int(), len() or math.sqrt() of it.",
                )

    def _check_sizes(self, traced: Tensor, shape: Shape, name: str) -> None:
        for dim, (extent, size) in enumerate(zip(traced.shape, shape, strict=True)):
            expression = extent.node.expr if isinstance(extent, torch.SymInt) else None
            if expression in self.symbols.sizes and self.symbols.sizes[expression] != size:
                raise ProgramError(
                    f"Dimension {dim} of {name} is {size}, and has to be {self.symbols.sizes[expression]}.",
                    "Declare both with the same Dim.",
                )

    def _add_op(self, call: fx.Node) -> None:
        b = self.b
        path, layer = next(reversed(call.meta.get("nn_module_stack", {}).values()), ("", ""))
        b.origin = origin_in_trace(call.meta.get("stack_trace") or "", path.removeprefix("model").lstrip("."))
        known = len(b.nodes)
        try:
            self.values[call] = self._lower(call)
        except UnsupportedError as error:
            follows = isinstance(error, DataDependentError) and any(
                not self._is_lowered(operand) for operand in call.all_input_nodes
            )
            complaint = (f"{_title(call)} {error}".strip(), str(b.origin))
            if self.allow_foreign and not self.unsupported:
                self._add_foreign(call, complaint)
            elif not follows:
                self._complain(*complaint)
        for node in islice(reversed(b.nodes.values()), len(b.nodes) - known):
            is_main = b.origin.module and _MAIN_OPS.get(node.op.kind, "?") in str(layer).rpartition(".")[2]
            self.wishes[node.name] = f"{b.origin.module}_{'' if is_main else _label(node)}"

    def _complain(self, what: str, place: str) -> None:
        self.unsupported.setdefault(what, {})[place] = None

    def _add_foreign(self, call: fx.Node, complaint: tuple[str, str]) -> None:
        if not can_be_foreign(call):
            return self._complain(*complaint)
        traced, kind = call.meta.get("val"), None
        with contextlib.suppress(UnsupportedError):
            kind = self.symbols.type(traced) if isinstance(traced, Tensor) else None
        if kind is None:
            self.open[call] = next((self.open[x] for x in call.all_input_nodes if x in self.open), complaint)
            return None
        try:
            self.values[call] = self.b.add(*foreign_op(call, self.values), kind.shape, kind.dtype)
        except UnsupportedError:
            self._complain(*complaint)
        return None

    def _is_lowered(self, call: fx.Node) -> bool:
        value = call.meta.get("val")
        if isinstance(value, _NUMBERS):
            return value.node.expr.free_symbols <= self.symbols.sizes.keys() | self.symbols.items.keys()
        return self.values.get(call) is not None

    def _lower(self, call: fx.Node) -> Any:
        traced: Any = call.meta.get("val")
        if _is_item(call):
            if source := self.values.get(call.all_input_nodes[0]):
                self.symbols.items[traced.node.expr] = self.b.reshape(source, ())
            return None
        tensors = list(traced) if isinstance(traced, tuple | list) else [traced]
        types = [self.symbols.type(x) if isinstance(x, Tensor) else None for x in tensors]
        if not (lowering := lowering_of(call)):
            raise UnsupportedError()
        if not all(map(self._is_lowered, call.all_input_nodes)):
            if not self.unsupported:
                raise UnsupportedError("with an argument that depends on the data")
            # It reads an unsupported op. Stand-ins let the walk go on, to find the others.
            results = [self.b.full(0, t.shape, t.dtype) if t else None for t in types]
        else:
            self.b.call, self.b.result = call, types[0] or TensorType((), DType.BOOL)
            args, kwargs = self._arguments(call)
            lowered = lowering(self.b, *args, **kwargs)
            results = [lowered] if isinstance(lowered, Node) else list(lowered)
        results += [None] * (len(types) - len(results))
        used = {user.args[1] for user in call.users if user.target is operator.getitem}
        if isinstance(traced, Tensor):
            return self._conform(results[0], types[0])
        return [self._conform(results[i], types[i]) if i in used else None for i in range(len(types))]

    def _conform(self, node: Node | None, wanted: TensorType | None) -> Node:
        assert wanted is not None
        if node is None or 0 in wanted.shape:
            return self.b.tensor(0, wanted.shape, wanted.dtype)
        node = self.b.cast(node, wanted.dtype)
        if node.shape == wanted.shape:
            return node
        if list(map(self.b.example, node.shape)) == list(map(self.b.example, wanted.shape)):
            return self.b.view(node, wanted.shape, axes(wanted.shape))  # The same sizes, written another way.
        return self.b.reshape(node, wanted.shape)

    def _arguments(self, call: fx.Node) -> tuple[list[Any], dict[str, Any]]:
        target: Any = call.target
        takes_items = torch.Tag.pointwise in target.tags or target.overloadpacket in _TAKE_ITEMS

        def read(operand: fx.Node) -> Any:
            traced = operand.meta.get("val")
            if not isinstance(traced, _NUMBERS):
                return as_operand(self.b, traced, self.values[operand])
            if self.symbols.depends_on_data(traced) and not takes_items:
                raise UnsupportedError("with an argument that is read from a tensor")
            return self.symbols.number(self.b, traced)

        args, kwargs = [], {}
        for position, parameter in enumerate(target._schema.arguments):
            if parameter.name not in _OPTIONS:
                given = call.args[position] if position < len(call.args) else parameter.default_value
                value = fx.map_arg(call.kwargs.get(parameter.name, given), read)
                if parameter.kwarg_only:
                    kwargs[parameter.name] = value
                else:
                    args.append(value)
        return args, kwargs

    def _with_state(
        self, outputs: list[Node], mutations: dict[str, Node], assignments: dict[str, Node]
    ) -> Graph:
        """The graph with its mutations.

        An assigned attribute is state only if its old value is read. Otherwise it is a cache, or a log.
        """
        is_attribute = {
            name: getattr(self.b.nodes[name].op, "role", "") == "constant" for name in assignments
        }
        pending = dict(assignments)
        mutations = {target: value for target, value in mutations.items() if target not in assignments}
        while True:
            updates = {target: value for target, value in mutations.items() if value.name != target}
            graph = remove_dead_code(self.b.finish(outputs, updates))
            read = {name for name in pending if graph.users[name] or name in graph.results}
            live = [
                n for n in pending if n in read or (not is_attribute[n] and pending[n].type == graph[n].type)
            ]
            if not live:
                return graph
            for name in live:
                mutations[name] = value = pending.pop(name)
                if value.type != graph[name].type:
                    raise ProgramError(
                        f"forward() replaces {self.wishes[name]}, a {graph[name].type}, with a {value.type}.",
                        "Give state a fixed shape and dtype: allocate it in full, and write into it.",
                    )

    def _tidy(self, graph: Graph, symbols: Sequence[Symbol]) -> Graph:
        """Names the nodes that are left, so that dead ones use up no names."""
        builder = Builder(symbols, graph.precision)
        builder.reserved |= RESERVED
        new: dict[str, Node] = {}
        for node in graph.nodes:
            op, builder.origin = node.op, node.origin
            if isinstance(op, ops.Weight) and op.role == "constant":
                if node.name in graph.mutations:
                    op = replace(op, role="buffer")
                elif not graph.users[node.name] and node.name not in graph.results:
                    continue
            inputs = [new[name] for name in node.inputs]
            new[node.name] = builder.add(op, inputs, node.shape, node.dtype, self.wishes[node.name])
        mutations = {new[target].name: new[value] for target, value in graph.mutations.items()}
        return builder.finish([new[name] for name in graph.outputs], mutations)


def _is_item(call: fx.Node) -> bool:
    is_read = call.target in (aten._local_scalar_dense.default, aten.item.default)
    return is_read and isinstance(call.meta.get("val"), _NUMBERS)


def _label(node: Node) -> str:
    match op := node.op:
        case ops.Cast():
            return f"as_{node.dtype}"
        case ops.Weight() | ops.Full():
            return "constant"
    return str(getattr(op, "function", op.kind))


def _title(call: fx.Node) -> str:
    """The op as the user would know it, if it came out of a decomposition."""
    op = call.meta.get("original_aten") or call.target
    return str(getattr(op, "overloadpacket", getattr(op, "__name__", op)))


def _some_places(places: list[str]) -> str:
    shown = "".join(f"\n    {place}" for place in places[:5] if place)
    return shown + (f"\n    and {len(places) - 5} more places" if len(places) > 5 else "")
