"""Attention steps: the operands, the score and the mask as functions, and the kernel that runs them."""

from stitch.codegen.cpp import boolean, indent, literal, storage_type
from stitch.codegen.expression import Values
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import evaluate, var
from stitch.ir.types import DType
from stitch.kernels.attention.candidates import mask_extents
from stitch.kernels.candidate import power_of_two
from stitch.kernels.configs import ShortAttention, Sm90FlashAttention
from stitch.kernels.sequence_configs import AttentionStrategy
from stitch.schedule.operands import heavy_op_of, heavy_operands, heavy_result
from stitch.schedule.plan import Plan, Step

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


def attention_source(plan: Plan, step: Step, strategy: AttentionStrategy) -> str:
    body, node = Body(plan, step), heavy_op_of(plan, step)
    assert isinstance(node.op, ops.Attention)
    q, k, v = heavy_operands(plan, step)
    output = heavy_result(plan, step)
    masks = plan.graph.operands(node)[3:]
    batch, heads, queries, kv_heads, keys = (f"int({body.size(n)})" for n in (*q.shape[:3], *k.shape[1:3]))
    mask_kind = "None" if not masks else "Bool" if masks[0].dtype == DType.BOOL else "Float"
    mask_kind = "Bias" if node.op.is_bias else mask_kind
    members = [
        f"using Element = {storage_type(node.dtype)};",
        f"static constexpr int kWidth = {q.shape[3]};",
        f"static constexpr float kScale = {literal(node.op.scale, DType.FLOAT32)};",
        f"static constexpr bool kCausal = {boolean(node.op.causal)}, kSoftmax = {boolean(node.op.softmax)};",
        f"static constexpr bool kShapesScores = {boolean(node.op.score)};",
        f"static constexpr Mask kMask = Mask::k{mask_kind};",
        f"static constexpr bool kMaskedRowsAreNan = {boolean(node.op.masked_rows == 'nan')};",
        "",
        "STITCH_INLINE Attention<Element> attention() const {",
        "  return {",
        *(
            f"    .{name} = {{{body.address(view)}, {', '.join(map(body.size, view.strides[:3]))}}},"
            for name, view in (("q", q), ("k", k), ("v", v), ("output", output))
        ),
        f"    .batch = {batch}, .heads = {heads}, .kv_heads = {kv_heads},",
        f"    .queries = {queries}, .keys = {keys},",
        "  };",
        "}",
        *_score_function(node.op.score),
        *(line for mask in masks for line in _mask_function(body, mask)),
    ]
    if isinstance(strategy, Sm90FlashAttention):
        if strategy.maps_mask:
            by_batch, by_head = (boolean(extent != 1) for extent in mask_extents(plan, step)[:2])
            members.append(f"static constexpr bool kMaskByBatch = {by_batch}, kMaskByHead = {by_head};")
        settings = f"{strategy.tile_queries}, {strategy.tile_keys}, {boolean(strategy.maps_mask)}"
        return body.source(
            ["attention/sm90_flash.cuh"], members, f"sm90::Sm90FlashAttention<Body, {settings}>"
        )
    if isinstance(strategy, ShortAttention):
        team = power_of_two(evaluate(q.shape[3], {}) / 4)
        return body.source(["attention/short.cuh"], members, f"ShortAttention<Body, {team}>")
    splitting = f"{strategy.kv_splits}, {boolean(strategy.clustered)}"
    kernel = f"Sm80FlashAttention<Body, {boolean(strategy.decode)}, {strategy.stages}, {splitting}>"
    return body.source(["attention/sm80_flash.cuh"], members, kernel)


def _score_function(terms: tuple[ops.Term, ...]) -> list[str]:
    lines = []
    for number, term in enumerate(terms, 1):
        operands = [f"x{operand}" for operand in term.operands]
        if term.function == "constant":
            code = literal(term.value, DType.FLOAT32)
        elif term.function in _OPERATORS:
            code = f" {_OPERATORS[term.function]} ".join(operands)
        else:
            code = f"op::{term.function}({', '.join(operands)})"
        lines.append(f"const auto x{number} = {code};")
    lines.append(f"return x{len(terms)};")
    return ["", "STITCH_DEVICE static float score(float x0) {", *indent(lines), "}"] if terms else []


def _mask_function(body: Body, mask: Node) -> list[str]:
    names = {f"_{name}": body.namer.fresh(name) for name in ("batch", "head", "query", "key")}
    values = Values(body, 1, body.graph.bounds.with_indices(dict(zip(names, mask.shape, strict=True))), names)
    code = values.value(mask, tuple(values.bounds.simplify(var(name)) for name in names)).code
    values.emit(f"return {code};")
    result = "bool" if mask.dtype == DType.BOOL else "float"
    parameters = ", ".join(f"Index {name}" for name in names.values())
    return ["", f"STITCH_DEVICE {result} mask({parameters}) const {{", *indent(values.scope.lines), "}"]
