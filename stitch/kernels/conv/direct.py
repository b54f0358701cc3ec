"""A direct convolution's step: the function that gives its input, and an epilogue that may pool."""

from stitch.codegen.cpp import boolean, indent, storage_type
from stitch.codegen.epilogue import generated_epilogue
from stitch.codegen.expression import LANE, Values
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import evaluate, var
from stitch.ir.symbolic.index import dense_strides
from stitch.kernels.candidate import widest_vector
from stitch.kernels.configs import DirectConvolution
from stitch.kernels.gemm.emit import window_members
from stitch.schedule.fusion.direct_convolution import receptive_field, result_pixels
from stitch.schedule.operands import heavy_op_of, heavy_operands
from stitch.schedule.plan import Plan, Step
from stitch.target.shared_memory import DIRECT_ROW_PADDING

_PLACE_NAMES = ("z", "y", "x")


def direct_source(plan: Plan, step: Step, strategy: DirectConvolution) -> str:
    body, conv, (filters,) = Body(plan, step), heavy_op_of(plan, step), heavy_operands(plan, step)
    assert step.domain is not None and isinstance(conv.op, ops.Convolution)
    places, pool = result_pixels(plan.graph, conv, step.domain)
    pitch = strategy.tile_n + DIRECT_ROW_PADDING
    tile_strides = [stride * pitch for stride in dense_strides(tuple(receptive_field(strategy.tile, pool)))]
    slides = ", ".join(f"Slide<{taps}, {stride}, 1, {padding}>" for taps, stride, padding in pool[1:])
    reads_all_filters = step.domain.pooled and step.domain.window > 1
    extents = " : ".join(f"dim == {dim} ? {body.size(extent)}" for dim, extent in enumerate(places[:-1]))
    members = [
        f"using Element = {storage_type(conv.dtype)};",
        *window_members(body),
        f"using Pool = Convolution<1, {slides}>;",
        f"static constexpr int kFilters = {conv.shape[1]}, kGroups = {conv.op.groups}, kPitch = {pitch};",
        f"static constexpr int kResultCols = {step.domain.cols if reads_all_filters else 0};",
        f"static constexpr bool kFiltersAreWeights = {boolean(plan.is_weight(filters.base))};",
        f"STITCH_INLINE const Element* filters() const {{ return {body.address(filters)}; }}",
        f"STITCH_INLINE Index places(int dim) const {{ return {extents} : {body.size(places[-1])}; }}",
        "",
        *_input(body, plan.graph[conv.inputs[0]], conv.op.groups),
        *generated_epilogue(body, tile_strides),
    ]
    sizes = ", ".join(map(str, (strategy.tile_n, strategy.warps, *strategy.tile)))
    return body.source(["conv/direct.cuh"], members, f"DirectConvolution<Body, {sizes}>")


def _input(body: Body, x: Node, groups: int) -> list[str]:
    channels = evaluate(x.shape[1], {})
    lanes = widest_vector([channels // groups], 4)
    wishes = ("chunk", "image", *_PLACE_NAMES[5 - len(x.shape) :])
    names = {f"_{wish}": body.namer.fresh(wish) for wish in wishes}
    extents = dict(zip(names, (channels // lanes, x.shape[0], *x.shape[2:]), strict=True))
    values = Values(body, lanes, body.graph.bounds.with_indices(extents), names, reads_anywhere=True)
    chunk, image, *at = map(var, names)
    result = values.value(x, tuple(map(values.bounds.simplify, (image, chunk * lanes + var(LANE), *at))))
    return [
        f"static constexpr int kInputLanes = {lanes};",
        f"STITCH_DEVICE auto input({', '.join(f'Index {name}' for name in names.values())}) const {{",
        *indent([*values.scope.lines, f"return {result.code};"]),
        "}",
        "",
    ]
