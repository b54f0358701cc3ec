"""The rules of the IR. A graph that breaks one is a fault in stitch, or a damaged file."""

import re
from collections.abc import Sequence

from stitch.errors import HarnessError
from stitch.ir import ops
from stitch.ir.builder import replaced
from stitch.ir.graph import Graph, Node
from stitch.ir.packed_weights import K_TILE, STRIP, WeightFormat
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import (
    Shape,
    Size,
    ceil_div,
    evaluate,
    evaluate_shape,
    names_in,
    product,
    substitute,
)
from stitch.ir.symbolic.index import axis_name, linear_form, over
from stitch.ir.types import DType, TensorType

_BITWISE = frozenset({"bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right"})
_ON_BOOL = frozenset(
    {"where", "maximum", "minimum", "bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"}
)
_ON_INTEGERS = _ON_BOOL | _BITWISE | {
    "neg", "abs", "sign", "relu", "add", "sub", "mul", "pow",
    "floor_divide", "trunc_divide", "remainder", "fmod",
}  # fmt: skip
_GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}


class InvalidGraphError(HarnessError):
    """A graph breaks a rule of the IR."""


class _Broken(Exception):
    """A broken rule, before `validate` has added where."""


def validate(graph: Graph, when: str = "") -> None:
    """Raises InvalidGraphError at the first rule that `graph` breaks. `when` goes into its message."""
    subject = "the graph"
    try:
        _check_symbols(graph)
        seen = {symbol.name for symbol in graph.symbols}
        defined: set[str] = set()
        for node in graph.nodes:
            subject = f"node {node}"
            _require(_is_identifier(node.name), "its name is not a C identifier")
            _require(node.name not in seen, "its name is taken")
            _require(defined.issuperset(node.inputs), "it reads a value that no earlier node gives")
            _check_node(graph, node)
            seen.add(node.name)
            defined.add(node.name)
        subject = "the graph"
        _check_interface(graph)
    except _Broken as broken:
        raise InvalidGraphError(f"Illegal IR{when} in {subject}: {broken}.") from None


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise _Broken(complaint)


def _is_identifier(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def _check_symbols(graph: Graph) -> None:
    _require(len(graph.example_sizes) == len(graph.symbols), "two symbols share a name")
    for symbol in graph.symbols:
        is_axis = re.fullmatch(r"i\d+", symbol.name)
        _require(_is_identifier(symbol.name) and not is_axis, f"{symbol.name} cannot name a symbol")
        _require(0 <= symbol.low <= symbol.example <= symbol.high, f"{symbol} has its example out of range")


def _check_interface(graph: Graph) -> None:
    for name in (*graph.results, *graph.mutations):
        _require(name in graph.by_name, f"there is no node {name}")
    for target, value in graph.mutations.items():
        _require(isinstance(graph[target].op, ops.Input | ops.Weight), f"{target} cannot be mutated")
        _require(graph[target].type == graph[value].type, f"{value} does not have the type of {target}")
    for kind in (ops.Input, ops.Random):
        positions = [node.op.position for node in graph.nodes if isinstance(node.op, kind)]
        _require(positions == list(range(len(positions))), f"its {kind.__name__} nodes are out of order")
    weights = [node.op for node in graph.nodes if isinstance(node.op, ops.Weight)]
    keys = [key for op in weights for key in (op.key, *op.tied_keys)]
    _require(len(set(keys)) == len(keys), "two weights share a key")


def _check_node(graph: Graph, node: Node) -> None:
    _require(names_in(*node.shape) <= graph.example_sizes.keys(), "its shape has an undeclared symbol")
    _require(min(evaluate_shape(node.shape, graph.example_sizes), default=0) >= 0, "it has a negative size")
    operands = graph.operands(node)
    counts = _operand_counts(node.op, len(operands))
    _require(len(operands) in counts, f"it has {len(operands)} operands")
    expected = _type_of(graph, node, operands)
    same_type = expected.dtype == node.dtype and _same_shape(graph, expected.shape, node.shape)
    _require(same_type, f"its operands make it {expected}")


def _operand_counts(op: ops.Op, given: int) -> tuple[int, ...]:
    match op:
        case ops.Pointwise():
            return (1 if op.function in ops.UNARY else 3 if op.function == "where" else 2,)
        case ops.Gather() | ops.Scatter():
            return (op.index.count(None) + (1 if isinstance(op, ops.Gather) else 2),)
        case ops.Concat():
            return (max(given, 1),)
        case ops.Scan(function="linear"):
            return (2,)
        case ops.Cast() | ops.Materialize() | ops.View() | ops.Reduce() | ops.Scan() | ops.Argsort():
            return (1,)
        case ops.NarrowMatmul():
            return (2, 4)
        case ops.PackedMatmul():
            return (2 if op.weights.shift == "none" else 3,)
        case ops.ScaledMatmul():
            return (3, 4)
        case ops.MatmulLike() | ops.ConvolutionLike():
            return (2,)
        case ops.PackedRoutedMatmul():
            return (3 if op.weights.shift == "none" else 4,)
        case ops.GroupedMatmul():
            return (3,)
        case ops.AttentionLike():
            return (3, 4)
        case ops.PagedAttention():
            return (7, 8) if op.prefetches else (6, 7)
        case ops.Recurrent():
            return (4 if op.layers == 1 else 6,)
        case ops.Stateful():
            return (op.leading, op.leading + 1, op.leading + 2)
        case ops.Foreign():
            return (given,)
    return (0,)


def _type_of(graph: Graph, node: Node, operands: list[Node]) -> TensorType:
    """Checks the operands, and gives the type that the node must have."""
    match op := node.op:
        case ops.Weight():
            _require(not names_in(*node.shape), "a weight has a dynamic size")
        case ops.Random():
            _require(node.dtype.is_float, "a draw must be a float")
        case ops.Full():
            _require(node.dtype.is_float or float(op.value).is_integer(), "its value is not an integer")
        case ops.Iota():
            _check_names(graph, [op.value], node.shape)
        case ops.Pointwise():
            return _pointwise_type(graph, op, operands)
        case ops.Cast():
            return TensorType(operands[0].shape, node.dtype)
        case ops.Materialize():
            return operands[0].type
        case ops.View():
            _check_map(graph, op.index, node.shape, operands[0], [], may_leave=op.fill is not None)
            return TensorType(node.shape, operands[0].dtype)
        case ops.Gather():
            _check_map(graph, op.index, node.shape, operands[0], operands[1:])
            return TensorType(node.shape, operands[0].dtype)
        case ops.Scatter():
            _check_map(graph, op.index, operands[1].shape, operands[0], operands[2:])
            return TensorType(operands[0].shape, _common_dtype(operands[:2]))
        case ops.Concat():
            return _concat_type(graph, op, operands)
        case ops.Reduce():
            (x,) = operands
            _require(op.dims == tuple(d for d in range(len(x.shape)) if d in op.dims), "its dims are illegal")
            shape = tuple(1 if dim in op.dims else extent for dim, extent in enumerate(x.shape))
            return TensorType(shape, DType.INT64 if op.function.startswith("arg") else x.dtype)
        case ops.Scan() | ops.Argsort():
            x = operands[0]
            _require(_same_shape(graph, x.shape, operands[-1].shape), "its operands differ in shape")
            _common_dtype(operands)
            _require(0 <= op.dim < len(x.shape), "its dim is out of range")
            if isinstance(op, ops.Scan):
                return x.type
            count = node.shape[op.dim] if len(node.shape) == len(x.shape) else x.shape[op.dim]
            _require(
                evaluate(count - x.shape[op.dim], graph.example_sizes) <= 0, "it is longer than its operand"
            )
            return TensorType(replaced(x.shape, op.dim, count), DType.INT64)
        case ops.PackedMatmul():
            _require_packed(op.weights, operands[0], node, operands[1:])
            return TensorType((operands[0].shape[0], node.shape[-1]), node.dtype)
        case ops.MatmulLike():
            a, b = (x.shape for x in operands[:2])
            _require(len(a) == len(b) >= 2, "its operands need one rank, of at least 2")
            _require(_same_shape(graph, (*a[:-2], a[-1]), b[:-1]), "the shapes of its operands do not fit")
            shape = (*a[:-1], b[-1])
            if isinstance(op, ops.ScaledMatmul):
                fit = (x.dtype == DType.FLOAT32 and _same_shape(graph, x.shape, shape) for x in operands[2:])
                _require(all(fit), "its scales and shifts need float32 and the shape of its result")
                return TensorType(shape, _common_dtype(operands[:2]))
            return TensorType(shape, _matmul_dtype(node, operands))
        case ops.PackedRoutedMatmul():
            x, codes, groups, *table = operands
            _require_packed(op.weights, x, node, [codes, *table], codes.shape[:1])
            matrices = (codes.shape[0], x.shape[1], node.shape[1])
            return TensorType(_grouped_shape(graph, op, x, matrices, groups), x.dtype)
        case ops.GroupedMatmul():
            x, weights, groups = operands
            return TensorType(_grouped_shape(graph, op, x, weights.shape, groups), _float_dtype(operands[:2]))
        case ops.ConvolutionLike():
            return TensorType(_convolution_shape(op, *operands), _float_dtype(operands))
        case ops.NarrowAttention():
            q, k, v, scales = operands
            _require(_common_dtype([q, k, v]).is_fp8 and node.dtype.is_half, "it takes FP8 to 16 bits")
            places = ceil_div(k.shape[2], 16) * 16
            shapes = (*v.shape, *scales.shape), (*k.shape[:2], q.shape[3], places, *q.shape[:2], 2)
            _require(_same_shape(graph, *shapes), "the shapes of its operands do not fit")
            return TensorType(_attention_shape(graph, op, [q, k, k]), node.dtype)
        case ops.AttentionLike():
            return TensorType(_attention_shape(graph, op, operands), _float_dtype(operands[:3]))
        case ops.PagedAttention():
            operands = operands[: len(operands) - op.prefetches]
            is_narrow = operands[1].dtype == operands[2].dtype == DType.FLOAT8_E4M3FN
            floats = [*operands[: 1 if is_narrow else 3], *operands[6:]]
            return TensorType(_paged_attention_shape(graph, op, operands), _float_dtype(floats))
        case ops.Recurrent():
            return TensorType(_recurrent_shape(graph, op, operands), _float_dtype(operands))
        case ops.Stateful():
            return _stateful_type(graph, op, node, operands)
    return node.type


def _same_shape(graph: Graph, left: Shape, right: Shape) -> bool:
    """Whether the shapes agree. Expressions that are written differently are compared at sample values."""
    if left == right or len(left) != len(right):
        return left == right
    example = graph.example_sizes
    samples = [example, *({**example, s.name: end} for s in graph.symbols for end in (s.low, s.high))]
    return all(evaluate_shape(left, sizes) == evaluate_shape(right, sizes) for sizes in samples)


def _common_dtype(operands: Sequence[Node]) -> DType:
    _require(len({x.dtype for x in operands}) == 1, "its operands differ in element type")
    return operands[0].dtype


def _float_dtype(operands: Sequence[Node]) -> DType:
    _require(operands[0].dtype.is_float, "its operands must be floats")
    return _common_dtype(operands)


def _matmul_dtype(node: Node, operands: list[Node]) -> DType:
    dtype = _common_dtype(operands[:2])
    if not isinstance(node.op, ops.NarrowMatmul):
        _require(dtype.is_float or dtype == DType.INT32, "its operands must be floats or int32")
        return dtype
    _require(dtype in (DType.FLOAT8_E4M3FN, DType.INT8), "its operands must be E4M3 or int8")
    if scales := operands[2:]:
        k_blocks, n_blocks = (ceil_div(extent, ops.SCALE_BLOCK) for extent in operands[1].shape)
        shapes = [(node.shape[0], k_blocks), (n_blocks, 2, k_blocks)]
        fit = [x.type for x in scales] == [TensorType(shape, DType.FLOAT32) for shape in shapes]
        _require(fit, "its scales do not fit")
    return node.dtype


def _require_packed(form: WeightFormat, x: Node, node: Node, parts: list[Node], leading: Shape = ()) -> None:
    _require(x.dtype.is_half and node.dtype.is_float, "it multiplies 16-bit floats")
    tiles = (*leading, ceil_div(x.shape[1], K_TILE), ceil_div(node.shape[-1], STRIP))
    _require(
        [x.shape for x in parts] == [(*tiles, n) for n in form.strip_elements()], "its weights do not fit"
    )


def _pointwise_type(graph: Graph, op: ops.Pointwise, operands: list[Node]) -> TensorType:
    shape = operands[0].shape
    _require(all(_same_shape(graph, x.shape, shape) for x in operands), "its operands differ in shape")
    if op.function == "where":
        _require(operands[0].dtype == DType.BOOL, "its condition must be a bool")
        operands = operands[1:]
    dtype = _common_dtype(operands)
    if op.function in ops.COMPARISONS:
        return TensorType(shape, DType.BOOL)
    allowed = _ON_BOOL if dtype == DType.BOOL else _ON_INTEGERS
    is_defined = op.function not in _BITWISE if dtype.is_float else op.function in allowed
    _require(is_defined, f"{op.function} is not defined on {dtype}")
    return TensorType(shape, dtype)


def _check_names(graph: Graph, sizes: Sequence[Size], shape: Shape) -> None:
    unknown = names_in(*sizes) - graph.example_sizes.keys() - {axis_name(dim) for dim in range(len(shape))}
    _require(not unknown, f"it uses the unknown names {sorted(unknown)}")


def _check_map(
    graph: Graph,
    index: Sequence[Size | None],
    domain: Shape,
    target: Node,
    tensors: Sequence[Node],
    may_leave: bool = False,
) -> None:
    """Checks that `index`, over `domain`, addresses `target`. `tensors` fill the places that are None."""
    _require(len(index) == len(target.shape), f"its index does not have the rank of {target.name}")
    _check_names(graph, [position for position in index if position is not None], domain)
    for tensor in tensors:
        _require(
            not tensor.dtype.is_float and tensor.dtype != DType.BOOL, f"{tensor.name} cannot be an index"
        )
        _require(_same_shape(graph, tensor.shape, domain), f"the index {tensor.name} has the wrong shape")
    shape = evaluate_shape(domain, graph.example_sizes)
    if may_leave or 0 in shape:
        return
    for position, extent in zip(index, target.shape, strict=True):
        # The interval is exact only for linear maps; for others it could reject a legal one.
        if position is not None and linear_form(concrete := substitute(position, graph.example_sizes), shape):
            low, high = over(Bounds({}), shape).interval(concrete)
            _require(low >= 0 and high < evaluate(extent, graph.example_sizes), f"it leaves {target.name}")


def _concat_type(graph: Graph, op: ops.Concat, parts: list[Node]) -> TensorType:
    _require(all(0 <= op.dim < len(part.shape) for part in parts), "its dim is out of range")
    shape = replaced(parts[0].shape, op.dim, sum((part.shape[op.dim] for part in parts), 0))
    fits = all(_same_shape(graph, replaced(part.shape, op.dim, shape[op.dim]), shape) for part in parts)
    _require(fits, "the shapes of its operands do not fit")
    return TensorType(shape, _common_dtype(parts))


def _grouped_shape(graph: Graph, op: ops.GroupedMatmul, x: Node, weights: Shape, groups: Node) -> Shape:
    repeat, ranks = (op.repeat, (1, 2)) if isinstance(op, ops.RoutedMatmul) else (1, (1,))
    are_right = (len(x.shape), len(weights)) == (2, 3) and len(groups.shape) in ranks
    _require(are_right, "its operands have the wrong ranks")
    rows = x.shape[0] * repeat
    fits = _same_shape(graph, (rows, x.shape[1]), (groups.type.numel, weights[1]))
    _require(fits, "the shapes of its operands do not fit")
    _require(not groups.dtype.is_float and groups.dtype != DType.BOOL, f"{groups.name} cannot be an index")
    return (rows, weights[2])


def _convolution_shape(op: ops.ConvolutionLike, x: Node, weight: Node) -> Shape:
    extra = op.output_padding or (0,) * len(op.stride)
    ranks = {len(x.shape) - 2, len(weight.shape) - 2, *map(len, (op.stride, op.padding, op.dilation, extra))}
    _require(len(ranks) == 1, "its operands and settings differ in rank")
    _require(
        min(*op.stride, *op.dilation, op.groups) > 0, "its strides, dilations and groups must be positive"
    )
    channels = (weight.shape[0], weight.shape[1] * op.groups)
    taken, given = channels if op.transposed else channels[::-1]
    _require(x.shape[1] == taken and weight.shape[0] % op.groups == 0, "its channels do not fit")
    extents = []
    for dim, stride in enumerate(op.stride):
        extent, span = x.shape[2 + dim], op.dilation[dim] * (weight.shape[2 + dim] - 1) + 1
        if op.transposed:
            extents.append((extent - 1) * stride - 2 * op.padding[dim] + span + extra[dim])
        else:
            margins = op.padding[dim] + op.end_padding[dim]
            extents.append((extent + margins - span) // stride + 1)
    return (x.shape[0], given, *extents)


def _attention_shape(graph: Graph, op: ops.AttentionLike, operands: list[Node]) -> Shape:
    in_order = all(0 <= n <= line for line, term in enumerate(op.score) for n in term.operands)
    _require(in_order, "its score function reads a line before that is computed")
    _require(all(len(x.shape) == 4 for x in operands), "its operands must have rank 4")
    q, k, v = (x.shape for x in operands[:3])
    fits = _same_shape(graph, (q[0], q[3], *k[:3]), (k[0], k[3], *v[:3])) and q[1] % k[1] == 0
    _require(fits, "the shapes of q, k and v do not fit")
    for mask in operands[3:]:
        _require(_same_shape(graph, mask.shape, (*q[:3], k[2])), "its mask has the wrong shape")
        _require(mask.dtype.is_float or mask.dtype == DType.BOOL, "its mask must be a bool or a float")
        _require(mask.dtype.is_float or isinstance(op, ops.Attention), "its bias must be a float")
    return (*q[:3], v[3])


def _paged_attention_shape(graph: Graph, op: ops.PagedAttention, operands: list[Node]) -> Shape:
    ranks = [len(x.shape) for x in operands]
    _require(ranks == [3, 3, 3, 2, 1, 1, 1][: len(operands)], "its operands have the wrong ranks")
    _require(all(x.dtype == DType.INT64 for x in operands[3:6]), "its indices must be int64")
    q, k, v, table, *vectors = (x.shape for x in operands)
    _require(not names_in(*q[1:], *k, *v, *table), "only its tokens may be dynamic")
    _require(min(op.page_size, op.window or 1) > 0 and k[1] % op.page_size == 0, "its pages do not fit")
    fits = all(_same_shape(graph, x, (n,)) for x, n in zip(vectors, (q[0], q[0], q[1]), strict=False))
    _require(fits and k == (*v[:2], q[2]) and q[1] % k[0] == 0, "the shapes of its operands do not fit")
    return (*q[:2], v[2])


def _recurrent_shape(graph: Graph, op: ops.Recurrent, operands: list[Node]) -> Shape:
    _require(
        [len(x.shape) for x in operands] == [3, 2, 2, 1, 2, 1][: len(operands)],
        "its operands have the wrong ranks",
    )
    (steps, batch, _), hidden = operands[0].shape, operands[2].shape[1]
    gates, state = _GATES[op.cell] * hidden, hidden * (2 if op.cell == "lstm" else 1)
    state, rows = op.layers * state, op.layers * gates
    shapes = [(steps, batch, gates), (batch, state), (rows, hidden), (rows,)]
    shapes += [(rows - gates, hidden), (rows - gates,)] if op.layers > 1 else []
    fits = all(_same_shape(graph, x.shape, shape) for x, shape in zip(operands, shapes, strict=True))
    _require(fits, "the shapes of its operands do not fit")
    return (steps, batch, state)


def _stateful_type(graph: Graph, op: ops.Stateful, node: Node, operands: list[Node]) -> TensorType:
    leading, carried = operands[: op.leading], operands[op.leading :]
    floats = [*leading, *carried[:1]]
    _require(all(x.dtype.is_half or x.dtype == DType.FLOAT32 for x in floats), "it takes 16 or 32-bit floats")
    states = carried[0] if carried else node if op.gives == "states" else None
    typed = _linear_attention_type if isinstance(op, ops.LinearAttention) else _short_convolution_type
    outputs = typed(graph, leading, states.shape[1:] if states else None)
    if len(carried) == 2:
        fits = outputs.shape[0] == 1 and carried[1].type == TensorType((carried[0].shape[0], 4), DType.INT64)
        _require(fits, "its spans do not fit")
    elif states:
        _require(_same_shape(graph, states.shape[:1], outputs.shape[:1]), "it needs a state for each row")
    return states.type if states and op.gives == "states" else outputs


def _linear_attention_type(graph: Graph, operands: list[Node], state: Shape | None) -> TensorType:
    _require(
        [len(x.shape) for x in operands] == [4, 4, 4, 3, 4, 2, 1, 4][: len(operands)],
        "its operands have the wrong ranks",
    )
    q, k, v, strengths, gates, rates = (x.shape for x in operands[:6])
    if len(operands) > 6:
        _require(
            operands[6].shape == v[2:3] and operands[7].type == operands[2].type, "its gate does not fit"
        )
    _require(not names_in(*k[2:], *v[2:]), "only its batch and its tokens may be dynamic")
    fits = _same_shape(graph, (*q, *k[:2], *strengths, *gates[:3]), (*k, *v[:2], *v[:3], *v[:3]))
    fits = fits and v[2] % k[2] == 0 and rates[0] == v[2] and {gates[3], rates[1]} <= {1, k[3]}
    fits = fits and (state is None or product(state) == v[2] * v[3] * k[3])
    _require(fits, "the shapes of its operands do not fit")
    return operands[2].type


def _short_convolution_type(graph: Graph, operands: list[Node], state: Shape | None) -> TensorType:
    _require([len(x.shape) for x in operands] == [3, 2, 1], "its operands have the wrong ranks")
    x, (channels, taps), bias = (x.shape for x in operands)
    _require(not names_in(channels, taps), "only its batch and its tokens may be dynamic")
    fits = state is None or (
        len(state) == 2 and state[0] == channels and graph.bounds.at_most(taps - 1, state[1])
    )
    _require(fits and x[2:] == bias == (channels,), "the shapes of its operands do not fit")
    return operands[0].type
