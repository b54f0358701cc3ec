"""Steps that walk along one dimension: scans, sorts and recurrent layers."""

from collections.abc import Mapping

from stitch.codegen.cpp import boolean, compute_type, size_expression
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.layout import Strided, unflatten_dims
from stitch.ir.symbolic.expr import Size, dot, product, var
from stitch.ir.symbolic.index import Index
from stitch.kernels.configs import Loops, ResidentRecurrent, TensorRecurrent
from stitch.kernels.sequence_configs import RecurrentStrategy
from stitch.schedule.operands import heavy_op_of, heavy_operands, heavy_result
from stitch.schedule.plan import Plan, Step


def sequential_source(plan: Plan, step: Step, strategy: Loops) -> str:
    body, node = Body(plan, step), heavy_op_of(plan, step)
    if isinstance(node.op, ops.Recurrent):
        return recurrent_source(plan, step, strategy)
    assert isinstance(node.op, ops.Scan | ops.Argsort)
    (operand,), result, dim = heavy_operands(plan, step), heavy_result(plan, step), node.op.dim
    others = [d for d in range(len(node.shape)) if d != dim]
    extents = {"line": product(node.shape[d] for d in others), "position": node.shape[dim]}
    at = _Accessors(body, extents)
    place = unflatten_dims(var("_line"), others, node.shape, at.bounds) | {dim: var("_position")}
    index = tuple(place[d] for d in range(len(node.shape)))
    if isinstance(node.op, ops.Scan):
        element = compute_type(node.dtype)
        header, call = "scan.cuh", f"scan_line<{node.op.function.title()}<{element}>>"
        output = at.writer(result, element, index)
    else:
        header, call = "sort.cuh", f"sort_line<{boolean(node.op.descending)}>"
        output = (
            f"STITCH_DEVICE int64_t& slot({at.parameters}) const {{ return *({at.address(result, index)}); }}"
        )
    members = [
        f"static constexpr int kBlock = {strategy.block_size};",
        f"using Threads = Team<kBlock, {strategy.threads_per_row}, true>;",
        f"STITCH_INLINE int64_t teams() const {{ return {body.size(extents['line'])}; }}",
        f"STITCH_INLINE int64_t length() const {{ return {body.size(extents['position'])}; }}",
        at.reader("read", operand, index),
        output,
        f"STITCH_DEVICE void operator()(const Threads& team) const {{ {call}(*this, team); }}",
    ]
    return body.source([header], members, "LoopsStep<Body>")


def recurrent_source(plan: Plan, step: Step, strategy: Loops | RecurrentStrategy) -> str:
    body, node = Body(plan, step), heavy_op_of(plan, step)
    op = node.op
    assert isinstance(op, ops.Recurrent)
    projected, initial, weight, bias, *between = heavy_operands(plan, step)
    is_fixed = all(plan.is_weight(view.base) for view in (weight, *between[:1]))

    def over(view: Strided, *names: str) -> "_Accessors":
        return _Accessors(body, dict(zip(names, view.shape, strict=True)))

    result = heavy_result(body.plan, body.step)
    members = [
        f"using Real = {compute_type(node.dtype)};",
        f"static constexpr Cell kCell = Cell::k{op.cell.title()};",
        f"static constexpr int kHidden = {weight.shape[1]}, kLayers = {op.layers};",
        f"static constexpr bool kReverse = {boolean(op.reverse)}, kWeightsAreFixed = {boolean(is_fixed)};",
        f"STITCH_INLINE int steps() const {{ return {body.size(node.shape[0])}; }}",
        f"STITCH_INLINE int batch() const {{ return {body.size(node.shape[1])}; }}",
        over(projected, "step", "sequence", "row").reader("projected", projected),
        over(initial, "sequence", "unit").reader("initial", initial),
        over(weight, "row", "unit").reader("weight", weight),
        over(bias, "row").reader("bias", bias),
        over(result, "step", "sequence", "unit").writer(result, "Real"),
    ]
    if between:
        members += [
            over(between[0], "row", "unit").reader("input_weight", between[0]),
            over(between[1], "row").reader("input_bias", between[1]),
            over(result, "step", "sequence", "unit").reader("written", result),
        ]
    if isinstance(strategy, TensorRecurrent):
        settings = f"{strategy.units}, {strategy.sequences}, {strategy.groups}, {strategy.sync_steps}"
        return body.source(["rnn/sm90_tensor.cuh"], members, f"sm90::TensorRecurrent<Body, {settings}>")
    if isinstance(strategy, ResidentRecurrent):
        kernel = f"sm90::ResidentRecurrent<Body, {strategy.cluster_size}, {strategy.threads_per_unit}>"
        return body.source(["rnn/sm90_resident.cuh"], members, kernel)
    return body.source(
        ["rnn/generic.cuh"],
        members,
        f"RecurrentStep<Body, {strategy.block_size}, {strategy.threads_per_row}>",
    )


class _Accessors:
    """Member functions of the indices in `extents`. Unless an index is given, those are the element's own."""

    def __init__(self, body: Body, extents: Mapping[str, Size]) -> None:
        self.body = body
        self.names = {f"_{name}": f"{name}_at" if name in body.variables else name for name in extents}
        self.bounds = body.graph.bounds.with_indices(dict(zip(self.names, extents.values(), strict=True)))
        self.parameters = ", ".join(f"Index {name}" for name in self.names.values())

    def address(self, view: Strided, index: Index | None) -> str:
        offset = self.bounds.simplify(dot(index or map(var, self.names), view.strides))
        self.body.spelt.append((offset, self.bounds))
        text = size_expression(offset, self.body.variables | self.names, self.bounds)
        return f"{self.body.address(view)} + ({text})"

    def reader(self, name: str, view: Strided, index: Index | None = None) -> str:
        load = f"load({self.address(view, index)})"
        return f"STITCH_DEVICE auto {name}({self.parameters}) const {{ return {load}; }}"

    def writer(self, view: Strided, element: str, index: Index | None = None) -> str:
        store = f"store({self.address(view, index)}, value);"
        return f"STITCH_DEVICE void write({self.parameters}, {element} value) const {{ {store} }}"
