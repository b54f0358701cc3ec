"""Matmul steps: the operands, the epilogue, and the library call or main loop that runs them."""

from stitch.codegen.body import Body
from stitch.codegen.cpp import boolean, indent, literal, storage_type
from stitch.codegen.tiled_kernels import HEADERS, kernel_type
from stitch.codegen.values import LANE, Scope, Value, Values
from stitch.ir import ops
from stitch.ir.bounds import Bounds
from stitch.ir.expr import Size, dot, evaluate, names_in, var
from stitch.ir.graph import Node
from stitch.ir.index import Index
from stitch.ir.types import DType
from stitch.planning.access import COL, ROW, columns_last
from stitch.planning.cost import is_tf32
from stitch.planning.layout import Strided
from stitch.planning.library_epilogue import LibraryEpilogue, match_library_epilogue
from stitch.planning.operands import anchor_of, product_operands
from stitch.planning.options.matmul import tiles_by_rows
from stitch.planning.options.option import widest_vector
from stitch.planning.plan import Plan, Step
from stitch.planning.strategies import (
    LibraryMatmul,
    TiledMatmul,
)

_ACTIVATIONS = {"relu": "kRelu", "gelu_tanh": "kGeluTanh"}


def matmul_source(plan: Plan, step: Step, strategy: LibraryMatmul | TiledMatmul) -> str:
    body = Body(plan, step)
    members = [*_problem(body), *_window(body)]
    if isinstance(strategy, LibraryMatmul):
        native = match_library_epilogue(plan, step)
        members += _library_epilogue(body, native) if native else _generated_epilogue(body)
        call = "LibraryMatmul" if native else "LibraryMatmulThenEpilogue"
        return body.source(["library_matmul.cuh"], members, f"{call}<Body, {strategy.algorithm}>")
    variants = tiles_by_rows(plan, step, strategy)
    step_type = kernel_type(variants[-1][1])
    for rows, tiles in variants[-2::-1]:
        step_type = f"ByRows<Body, {rows},\n    {kernel_type(tiles)},\n    {step_type}>"
    includes = sorted({HEADERS[tiles.name] for _, tiles in variants})
    return body.source(includes, [*members, *_generated_epilogue(body)], step_type)


def _matrix(body: Body, view: Strided, *, prefer_transposed: bool = False) -> str:
    for transposed in (prefer_transposed, not prefer_transposed):
        pitch = (view.transposed if transposed else view).row_pitch(body.graph.bounds)
        if pitch is not None:
            fields = (body.address(view), body.size(pitch), boolean(transposed), body.size(view.strides[0]))
            return f"{{{', '.join(fields)}}}"
    raise AssertionError(f"{view.base} is not a matrix")


def _problem(body: Body) -> list[str]:
    a, b = product_operands(body.plan, body.step)
    batch, m, k, n = map(body.size, (*a.shape, b.shape[2]))
    return [
        f"using Element = {storage_type(anchor_of(body.plan, body.step).dtype)};",
        "Matmul<Element> matmul() const {",
        f"  return {{.a = {_matrix(body, a)},",
        f"          .b = {_matrix(body, b, prefer_transposed=True)},",
        f"          .batch = {batch}, .m = {m}, .n = {n}, .k = {k},",
        f"          .b_is_weight = {boolean(body.plan.is_weight(b.base))},"
        f" .allow_tf32 = {boolean(is_tf32(body.graph, anchor_of(body.plan, body.step)))}}};",
        "}",
        "",
    ]


def _window(body: Body) -> list[str]:
    node = anchor_of(body.plan, body.step)
    if not isinstance(node.op, ops.Convolution):
        return []
    op, (x, weight) = node.op, body.graph.operands(node)
    settings = zip(weight.shape[2:], op.stride, op.dilation, op.padding, strict=True)
    slides = ", ".join(f"Slide<{', '.join(map(str, slide))}>" for slide in settings)
    inputs, outputs = (", ".join(map(body.size, sizes[2:])) for sizes in (x.shape, node.shape))
    return [
        f"using Window = Convolution<{x.shape[1]}, {slides}>;",
        "STITCH_INLINE Window window() const {",
        f"  return {{.input = {{{inputs}}}, .output = {{{outputs}}}}};",
        "}",
        "",
    ]


def _library_epilogue(body: Body, epilogue: LibraryEpilogue) -> list[str]:
    fields = [f".output = {_matrix(body, epilogue.output)},"]
    if epilogue.scale != 1:
        fields.append(f".scale = {literal(epilogue.scale, DType.FLOAT64)},")
    for name, view in (("bias", epilogue.bias), ("residual", epilogue.residual)):
        if view:
            fields.append(f".{name} = {body.address(view)},")
    if epilogue.activation != "none":
        fields.append(f".activation = Activation::{_ACTIVATIONS[epilogue.activation]},")
    return ["LibraryEpilogue<Element> epilogue() const {", "  return {", *indent(indent(fields)), "  };", "}"]


def _generated_epilogue(body: Body) -> list[str]:
    domain, matmul = body.step.domain, anchor_of(body.plan, body.step)
    assert domain is not None
    edges = [domain.cols, *(edge for span in domain.spans.values() for edge in span)]
    lanes = widest_vector(edges, 16 // min(matmul.dtype.itemsize, 4))
    between = _columns_between_rows(body)
    if between > 1:
        lanes = min(lanes, between)
    while domain.cropped and not _lanes_are_cropped_alike(body, lanes):
        lanes //= 2
    names = {ROW: body.namer.fresh("row"), COL: body.namer.fresh("chunk")}
    visits, sections = [], []
    for name, (start, end) in domain.spans.items():
        method = body.namer.fresh(f"write_{name}")
        first = f" - {body.size(start // lanes)}" if start != 0 else ""
        span = f"{body.size(start // lanes)}, {body.size(end // lanes)}"
        visits.append(
            f"visit({span}, [this](Index row, Index chunk) {{ return {method}(row, chunk{first}); }});"
        )
        bounds = body.graph.bounds.with_indices({ROW: domain.rows, COL: (end - start) // lanes})
        values = _EpilogueValues(body, lanes, bounds, names, matmul)
        widened: dict[str, Size] = {COL: var(COL) * lanes + var(LANE)}
        lines = values.section(
            body.graph[name], tuple(values.bounds.simplify(s, widened) for s in domain.places[name])
        )
        sections += [
            f"STITCH_DEVICE auto {method}(Index {names[ROW]}, Index {names[COL]}) const {{",
            *indent(lines),
            "}",
            "",
        ]
    return [
        *sections,
        f"static constexpr int kVector = {lanes}, kRatio = {domain.ratio};",
        *[f"static constexpr int kChunksBetweenRows = {max(1, between // lanes)};"] * bool(between),
        "template <class Visit>",
        "STITCH_DEVICE void sections(Visit visit) const {",
        *indent(visits),
        "}",
    ]


def _lanes_are_cropped_alike(body: Body, lanes: int) -> bool:
    domain = body.step.domain
    assert domain is not None
    bounds = body.graph.bounds.with_indices({ROW: domain.rows, COL: domain.cols // lanes, LANE: lanes})
    for name, place in domain.places.items():
        for size, extent in zip(place, body.graph[name].shape, strict=True):
            at = bounds.simplify(size, {COL: var(COL) * lanes + var(LANE)})
            if LANE in names_in(at) and not bounds.within(at, extent):
                return False
    return True


def _columns_between_rows(body: Body) -> int:
    """If every result runs down the columns, how many columns lie side by side between two rows. Else 0."""
    assert body.step.domain is not None
    found = set()
    for name, place in body.step.domain.places.items():
        if isinstance(body.graph[name].op, ops.Scatter):
            return 0
        address = dot(place, body.plan.buffers[name].strides)

        def moved(row: int, col: int, address: Size = address) -> int:
            origin = {**body.graph.example_sizes, ROW: 0, COL: 0}
            return abs(evaluate(address, {**origin, ROW: row, COL: col}) - evaluate(address, origin))

        below = moved(1, 0)
        is_interleaved = below in (2, 4) and moved(0, below - 1) == below - 1
        found.add(below if is_interleaved else int(0 < below < moved(0, 1)))
    return min(found)


class _EpilogueValues(Values):
    """Computes whatever does not need the product ahead of the function that is handed the product."""

    def __init__(
        self, body: Body, lanes: int, bounds: Bounds, variables: dict[str, str], matmul: Node
    ) -> None:
        super().__init__(body, lanes, bounds, variables)
        self._matmul = matmul
        self._is_cropped = body.step.domain is not None and body.step.domain.cropped
        self._early = self.scope
        self._late: Scope | None = None
        self._needs_product = {matmul.name}
        for name in body.step.nodes:
            if self._needs_product.intersection(self.graph[name].inputs):
                self._needs_product.add(name)

    def section(self, result: Node, place: Index) -> list[str]:
        tests = []
        if self._is_cropped:
            tests = self.range_tests(result, place)
            place = self.clamped(result, place)
        with self.block("return [=, this](const auto* product) {", "};"):
            self._late = self.scope
            if tests:
                self.emit(f"if (!({' && '.join(map(str, tests))})) return;")
            self.write(result, place)
        return self.scope.lines

    def value(self, node: Node, index: Index) -> Value:
        if self.scope is not self._late or node.name in self._needs_product:
            return super().value(node, index)
        late, self.scope = self.scope, self._early
        found = super().value(node, index)
        self.scope = late
        return found

    def compute(self, node: Node, index: Index) -> Value:
        if node is self._matmul:
            own = self.bounds.simplify(var(COL) * self.lanes + var(LANE))
            return self.load(node, "product", own if self._is_cropped else columns_last(node, index)[-1])
        return super().compute(node, index)
