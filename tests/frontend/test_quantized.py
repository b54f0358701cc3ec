"""Quantised models come in as plain tensors and plain maths."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stitch.errors import ProgramError, UsageError
from stitch.frontend.capture import capture
from stitch.frontend.check import check_capture
from stitch.frontend.program.load import Program, ProgramOptions, load_program
from stitch.frontend.weightless import capture_weightless
from stitch.ir import ops
from stitch.planning.planner import make_plan
from stitch.reference import interpreter
from stitch.runtime.quantization import parts_of, quantize_weight, tile_packed, tile_unpacked
from stitch.runtime.weight_files import write_weights
from stitch.target.spec import Target
from tests.frontend.helpers import Function, captured, nodes_of, sources_at
from tests.quantized import GPU_ONLY, QUIET, SCHEMES, TILE_PACKED, ao, block, by_config, by_weight

FP8 = torch.float8_e4m3fn
ROWS = ({1: torch.export.Dim("rows", min=1, max=64)},)


def error(result, reference):
    return float((result.double() - reference.double()).norm() / reference.double().norm())


def graph_result(captured_model):
    graph = captured_model.graph
    sources = sources_at(captured_model, graph.example_sizes)
    return interpreter.run(graph, sources, graph.example_sizes)[graph.outputs[0]]


def quantized(model, x, recipe):
    return Program.from_module(model, (x,), options=ProgramOptions(quantize=recipe))


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_the_graph_computes_what_torchao_does(scheme, device):
    model, x = block(device)
    layer = model.gate
    wide = layer(x)
    SCHEMES[scheme](layer)
    weight = layer.weight

    result = captured(layer, x, dynamic_shapes=ROWS)
    check_capture(result)

    assert layer.weight is weight and type(layer) is nn.Linear
    assert result.program.peer is layer
    assert result.weights["_weight_qdata"].data_ptr() == weight.qdata.data_ptr()
    assert 1e-3 < error(graph_result(result), wide) < 0.12
    if device == "cuda" or scheme not in GPU_ONLY:
        assert error(graph_result(result), layer(x)) < 5e-3


@torch.no_grad()
def test_int4_for_cpus():
    from torchao.prototype.quantization.int4.int4_opaque_tensor import Int4OpaqueTensor

    layer, x = nn.Linear(128, 80).bfloat16(), torch.randn(3, 128).bfloat16()
    by_weight(lambda weight: Int4OpaqueTensor.from_hp(weight, [1, 32]))(layer)
    assert error(graph_result(captured(layer, x)), layer(x)) < 1e-2


def test_plain_int4_is_twos_complement_with_the_even_code_low():
    codes = torch.randint(-8, 8, (16, 64), dtype=torch.int8)
    scale, zero = torch.rand(2, 16).bfloat16(), torch.randn(2, 16).bfloat16()
    layer, x = nn.Linear(64, 16, bias=False), torch.randn(3, 64).bfloat16()
    packed = ao.Int4Tensor(codes[:, ::2] & 15 | codes[:, 1::2] << 4, scale, zero, [1, 32], codes.shape)
    layer.weight = nn.Parameter(packed, requires_grad=False)
    weight = (codes.view(16, 2, 32) * scale.t()[..., None].float() + zero.t()[..., None]).flatten(1)
    assert error(graph_result(captured(layer, x)), x.float() @ weight.t()) < 1e-2


@torch.no_grad()
def test_a_quantised_tensor_works_wherever_the_model_holds_it():
    table = nn.Parameter(ao.Int8Tensor.from_hp(torch.randn(32, 16), ao.PerRow()), requires_grad=False)
    model = Function(lambda m, ids: F.linear(F.embedding(ids, m.table), m.head), table=table, head=table)
    result = captured(model, ids := torch.tensor([3, 1, 31]))
    torch.testing.assert_close(graph_result(result), model(ids))
    assert result.graph.weights[0].op.tied_keys == ("_head_qdata",)


def test_a_format_that_is_not_supported_is_named():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    layer = nn.Sequential(nn.Linear(64, 32))
    by_weight(lambda weight: MXTensor.to_mx(weight, FP8, 32))(layer)
    with pytest.raises(ProgramError, match=r"0\.weight is torchao's MXTensor"):
        captured(layer, torch.randn(2, 64))


def test_the_tile_layout_is_that_of_the_mma_fragment():
    codes = torch.randint(0, 16, (16, 256), dtype=torch.int32)
    packed = tile_packed(codes)
    # Row 13 is lanes 20 to 23 of the second tile. Lane 22 starts at 4, and its word 1 is 32 further on.
    word = [codes[13, 128 + 32 + 4 + k] for k in (0, 8, 16, 24, 1, 9, 17, 25)]
    assert int(packed[1, 1, 22, 1]) % 2**32 == sum(int(code) << 4 * at for at, code in enumerate(word))
    assert torch.equal(tile_unpacked(packed), codes)


RECIPES = {
    "fp8": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), **QUIET),
    "int8": lambda: ao.Int8WeightOnlyConfig(**QUIET),
    "int4": lambda: TILE_PACKED,
}


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_a_recipe_gives_the_bits_that_torchao_gives(recipe):
    layer, x = nn.Linear(384, 48).cuda().bfloat16(), torch.randn(5, 384).cuda().bfloat16()
    ours = quantize_weight(layer.weight, recipe)
    by_config(RECIPES[recipe])(layer)
    for name, part in parts_of(layer.weight).items():
        assert torch.equal(part.view(torch.uint8), getattr(ours, name).view(torch.uint8)), name
    assert torch.equal(F.linear(x, ours, layer.bias), layer(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_a_recipe_narrows_a_copy_and_measures_the_error(recipe, dtype, device):
    model, x = block(device, dtype)
    x[0, 0] = 0
    before = copy.deepcopy(model.state_dict())
    program = quantized(model, x, recipe)

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    result = program.model(x)
    assert result.dtype == dtype and result.isfinite().all()
    assert program.quantization.layers == 3
    assert program.quantization.error == pytest.approx(error(result, model(x)), rel=1e-3)
    assert 1e-4 < program.quantization.error < 0.03


def test_a_recipe_leaves_what_torchao_leaves_and_says_so():
    embedding, head = nn.Embedding(32, 128), nn.Linear(128, 32, bias=False)
    head.weight = embedding.weight
    program = quantized(nn.Sequential(embedding, head, nn.Linear(32, 128)), torch.tensor([1, 2]), "int4")
    assert program.quantization.skipped == ["2"]
    assert program.model[0].weight is embedding.weight
    assert "1 of 2 linear layers" in str(program.quantization)
    with pytest.raises(UsageError, match="a multiple of 128 inputs"):
        quantized(nn.Linear(32, 32), torch.randn(2, 32), "int4")
    with pytest.raises(UsageError, match="quantize cannot be 'int3'"):
        ProgramOptions.of(None, "int3")


def test_measuring_the_error_leaves_state_alone():
    def count(m, x):
        m.calls += 1
        return m.layer(x.add_(1))

    model, x = Function(count, layer=nn.Linear(16, 16), calls=torch.zeros(())), torch.zeros(2, 16)
    program = quantized(model, x, "int8")
    assert model.calls == program.model.calls == x.sum() == 0
    assert program.quantization.error < 0.02


PROGRAM = """
import torch
from tests.quantized import Block as Model
def get_inputs(): return [torch.randn(2, 128)]
"""


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_program_takes_wide_or_narrow_weights_and_is_planned_without_any(recipe, tmp_path):
    (path := tmp_path / "block.py").write_text(PROGRAM)
    options = ProgramOptions(device="cpu", dtype="bf16", quantize=recipe)
    model, x = block(seed=5)
    narrow = quantized(model, x, recipe).model.state_dict()
    for weights in (model.state_dict(), narrow):
        write_weights(file := tmp_path / "weights.safetensors", weights)
        loaded = load_program(path, options.model_copy(update={"weights": file}))
        torch.testing.assert_close(loaded.model.state_dict(), narrow, rtol=0, atol=0)
    assert capture_weightless(path, options) == capture(loaded).graph


def scaled_operands(device, rows=32, depth=256, columns=128):
    left, right = torch.randn(rows, depth, device=device), torch.randn(columns, depth, device=device)
    return left.to(FP8), right.to(FP8).t(), lambda *shape: torch.rand(shape, device=device) + 0.5


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("fast", [False, True])
def test_scaled_mm(by_row, fast, device):
    left, right, scales = scaled_operands(device)
    pair = (scales(32, 1), scales(1, 128)) if by_row else (scales(), scales())

    def product(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b.t(), scale_a, scale_b, bias, None, torch.bfloat16, fast)

    arguments = (left, right.t(), *pair, scales(128).bfloat16())
    result = captured(product, *arguments)
    assert error(graph_result(result), product(*arguments)) < 5e-3
    assert [x.op for x in nodes_of(result.graph, ops.Matmul)] == [ops.Matmul(fast_accumulation=fast)]


def test_scaled_mm_by_recipe(device):
    left, right, scales = scaled_operands(device)

    def product(a, b, scale_a, scale_b):
        return F.scaled_mm(a, b.t(), scale_a, F.ScalingType.RowWise, scale_b, F.ScalingType.RowWise)

    arguments = (left, right.t(), scales(32, 1), scales(1, 128))
    assert error(graph_result(captured(product, *arguments)), product(*arguments)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "depth", "shape"),
    [("_scaled_mm", 512, (3, 4)), ("1x128", 768, (6, 384)), ("128x128", 768, (3, 8))],
)
def test_scaled_mm_by_block(form, depth, shape):
    left, right, scales = scaled_operands("cuda", 256, depth, 384)

    def product(a, b, scale_a, scale_b):
        if form == "_scaled_mm":
            return torch._scaled_mm(a, b.t(), scale_a.t(), scale_b.t(), out_dtype=torch.bfloat16)
        recipe = getattr(F.ScalingType, f"BlockWise{form}")
        return F.scaled_mm(a, b.t(), scale_a.t(), F.ScalingType.BlockWise1x128, scale_b.t(), recipe)

    arguments = (left, right.t(), scales(depth // 128, 256), scales(*shape))
    assert error(graph_result(captured(product, *arguments)), product(*arguments)) < 5e-3


def test_int_mm_is_exact(device):
    left, right = (torch.randint(100, 128, (32, 2048), dtype=torch.int8, device=device) for _ in range(2))
    result = graph_result(captured(lambda a, b: torch._int_mm(a, b.t()), left, right))
    assert torch.equal(result.cpu(), left.cpu().int() @ right.cpu().int().t())


@pytest.mark.gpu
@pytest.mark.parametrize("inner_tiles", [2, 4, 8])
def test_int4pack_mm(inner_tiles):
    pairs = torch.randint(0, 256, (16, 512), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(pairs, inner_tiles)
    x, table = (torch.randn(shape, device="cuda").bfloat16() for shape in ((3, 1024), (16, 16, 2)))
    result = captured(
        lambda *args: torch._weight_int4pack_mm(args[0], args[1], 64, args[2]), x, packed, table
    )
    assert error(graph_result(result), torch._weight_int4pack_mm(x, packed, 64, table)) < 1e-2


def test_int8pack_mm():
    arguments = (torch.randn(3, 64), torch.randint(-128, 128, (8, 64), dtype=torch.int8), torch.rand(8))
    result = captured(lambda *args: torch._weight_int8pack_mm(*args), *arguments)
    assert error(graph_result(result), torch._weight_int8pack_mm(*arguments)) < 1e-5


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.int8, torch.uint8),
        (torch.int32, torch.int8),
        (torch.int8, torch.int32),
        (torch.int32, torch.int64),
    ],
)
def test_integers_viewed_as_other_integers(source, target):
    x = torch.randint(torch.iinfo(source).min, torch.iinfo(source).max, (3, 8), dtype=source)
    assert torch.equal(graph_result(captured(lambda x: x.view(target) ^ 1, x)), x.view(target) ^ 1)


def attend(_, q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def heads(width=128, device="cpu"):
    return tuple(torch.randn(2, count, 80, width, device=device).bfloat16() for count in (4, 2, 2))


def test_fp8_attention_narrows_each_head_by_itself(device):
    model, (q, k, v) = Function(attend), heads(device=device)
    v[:, 0] *= 1e-6
    program = Program.from_module(model, (q, k, v), options=ProgramOptions(quantize="fp8-attention"))
    result = capture(program)
    check_capture(result)

    assert type(model) is Function and type(program.peer) is Function
    assert program.quantization.attention_calls == 1 and 0.01 < program.quantization.error < 0.08
    assert 0.01 < error(graph_result(result)[:, :2], model(q, k, v)[:, :2]) < 0.08
    assert nodes_of(make_plan(result.graph, Target()).graph, ops.NarrowAttention)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [("fp8-attention", "heads of 128"), ("fp8-kv-cache", "compile_causal_lm"), ("fp8,int8", "cannot be")],
)
def test_a_recipe_that_would_do_nothing_is_refused(recipe, message):
    with pytest.raises(UsageError, match=message):
        Program.from_module(Function(attend), heads(64), options=ProgramOptions(quantize=recipe))


def test_pytorchs_quantised_attention_has_a_scale_for_each_head_of_the_keys():
    def quantized_attention(*operands):
        return torch.ops.aten._scaled_dot_product_flash_attention.quantized(*operands, 0.0, True, False)[0]

    codes, scales = [x.to(FP8) for x in heads()], [torch.rand(2, 2) + 0.5 for _ in range(3)]
    result = captured(quantized_attention, *codes, *scales)
    wide = (
        x.float() * y.repeat_interleave(x.shape[1] // 2, 1)[..., None, None]
        for x, y in zip(codes, scales, strict=True)
    )
    assert error(graph_result(result), attend(None, *wide)) < 0.04
    assert nodes_of(make_plan(result.graph, Target()).graph, ops.NarrowAttention)
