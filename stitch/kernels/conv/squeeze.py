"""The generated code of a sum over each image's pixels, in a depthwise convolution's step."""

from stitch.codegen.cpp import indent
from stitch.codegen.expression import LANE, Value, Values
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import COL, ROW
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import var
from stitch.ir.symbolic.index import Index, compose, over, reshaped
from stitch.schedule.fusion.loop_nest import grid_bounds, grid_index
from stitch.schedule.plan import FusedPlan, FusedStep


def squeeze_of(plan: FusedPlan, step: FusedStep) -> Node | None:
    """The step's sum over the pixels, if it has one."""
    return next((node for name in step.nodes if isinstance((node := plan.graph[name]).op, ops.Reduce)), None)


def squeeze_members(body: Body, total: Node, held: int) -> list[str]:
    """What `conv/squeeze.cuh` asks of a body, for threads that hold `held` channels."""
    return [*_terms(body, total, held), "", *_finish(body, total), ""]


class _StoredValues(Values):
    """Reads the epilogue's results back. The compiler takes them from the stores before."""

    def compute(self, node: Node, index: Index) -> Value:
        if node.name in self.body.step.epilogue.indices:
            return self.load(node, self.body.pointers[node.name], self._address(node, index))
        return super().compute(node, index)


def _terms(body: Body, total: Node, held: int) -> list[str]:
    (summed,), epilogue = body.graph.operands(total), body.step.epilogue
    names = {ROW: body.namer.fresh("row"), COL: body.namer.fresh("chunk")}
    values = _StoredValues(body, held, grid_bounds(body.graph, epilogue.rows, epilogue.cols // held), names)
    whole = grid_bounds(body.graph, epilogue.rows, epilogue.cols)
    index = grid_index(summed.shape, (0, *range(2, len(summed.shape))), [1], whole)
    result = values.value(
        summed, tuple(values.bounds.simplify(x, {COL: var(COL) * held + var(LANE)}) for x in index)
    )
    return [
        f"STITCH_DEVICE Vec<float, {held}> terms(Index {names[ROW]}, Index {names[COL]}) const {{",
        *indent([*values.scope.lines, f"return {result.code};"]),
        "}",
    ]


def _finish(body: Body, total: Node) -> list[str]:
    graph, names = body.graph, {ROW: body.namer.fresh("image"), COL: body.namer.fresh("channel")}
    values, name = Values(body, 1, grid_bounds(graph, *total.shape[:2]), names), body.namer.fresh(total.name)
    values.totals[total.name] = Value(name)
    own = grid_index(total.shape, [0], [1], values.bounds)
    for result in (graph[x] for x in body.step.writes if x not in body.step.epilogue.indices):
        index = reshaped(result.shape, total.shape, over(graph.bounds, total.shape))
        values.write(result, compose(index, own, values.bounds))
    return [
        f"STITCH_DEVICE void finish_sum(Index {names[ROW]}, Index {names[COL]}, float {name}) const {{",
        *indent(values.scope.lines),
        "}",
    ]
