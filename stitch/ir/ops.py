"""The ops. Each gives one tensor and has no effect; a graph lists its mutations apart.

Nothing broadcasts or promotes by itself: a `View` or a `Cast` does it in the open. Arithmetic on 16-bit
floats is carried out in float32, and a kernel may skip the rounding between two such ops.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, TypeAlias, get_args

from pydantic import BeforeValidator, Field, PlainSerializer

from stitch.ir.packed_weights import WeightFormat
from stitch.ir.symbolic.expr import Size
from stitch.ir.upgrade import upgrade_op

# JSON has no infinity or NaN, so they are stored as the strings that float() reads.
Scalar: TypeAlias = Annotated[
    bool | int | float, PlainSerializer(lambda v: v if math.isfinite(v) else str(v), when_used="json")
]

Unary: TypeAlias = Literal[
    "neg", "abs", "sign", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt",
    "reciprocal", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh",
    "atanh", "erf", "erfc", "lgamma", "floor", "ceil", "round", "trunc", "sigmoid", "relu", "silu", "gelu",
    "gelu_tanh", "bitwise_not",
]  # fmt: skip
Binary: TypeAlias = Literal[
    "add", "sub", "mul", "div", "floor_divide", "trunc_divide", "remainder", "fmod", "pow", "atan2",
    "copysign", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right",
]  # fmt: skip
Comparison: TypeAlias = Literal["eq", "ne", "lt", "le", "gt", "ge"]
PointwiseFunction: TypeAlias = Unary | Binary | Comparison | Literal["where"]
Combiner: TypeAlias = Literal["sum", "prod", "max", "min"]

UNARY: frozenset[str] = frozenset(get_args(Unary))
BINARY: frozenset[str] = frozenset(get_args(Binary))
COMPARISONS: frozenset[str] = frozenset(get_args(Comparison))
# `maximum` and `minimum` are left out: between 0.0 and -0.0, the order decides.
COMMUTATIVE = frozenset({"add", "mul", "eq", "ne", "bitwise_and", "bitwise_or", "bitwise_xor"})


@dataclass(frozen=True)
class Input:
    """The tensor at `position` among the flattened arguments of a call."""

    position: int
    kind: Literal["input"] = field(default="input", repr=False)


@dataclass(frozen=True)
class Weight:
    """A parameter, buffer or constant under its `state_dict` name. One that is mutated is *state*.

    A `live` one may change between any two calls, so nothing is computed from it ahead of a call.
    """

    key: str
    role: Literal["parameter", "buffer", "constant"] = "parameter"
    tied_keys: tuple[str, ...] = ()
    live: bool = False
    kind: Literal["weight"] = field(default="weight", repr=False)


@dataclass(frozen=True)
class Random:
    """An RNG input, drawn afresh for each call. `position` counts the draws in the model's order."""

    position: int
    distribution: Literal["uniform", "normal"]
    kind: Literal["random"] = field(default="random", repr=False)


@dataclass(frozen=True)
class Full:
    """A tensor of one value. Like a Python scalar in PyTorch, it meets 16-bit operands as a float32."""

    value: Scalar
    kind: Literal["full"] = field(default="full", repr=False)


@dataclass(frozen=True)
class Iota:
    """The value of an expression in the axes and size symbols: `arange`, or a size used as a number."""

    value: Size
    kind: Literal["iota"] = field(default="iota", repr=False)


@dataclass(frozen=True)
class Pointwise:
    """An elementwise function, named as in PyTorch.

    Operands share a shape and, but for the condition of `where`, a type.
    """

    function: PointwiseFunction
    kind: Literal["pointwise"] = field(default="pointwise", repr=False)


@dataclass(frozen=True)
class Cast:
    """Converts to the node's type, and always rounds. E4M3 saturates, as from PyTorch 2.13 on."""

    kind: Literal["cast"] = field(default="cast", repr=False)


@dataclass(frozen=True)
class View:
    """`result[i] = source[index(i)]`. With a `fill`, places outside the source hold that value."""

    index: tuple[Size, ...]
    fill: Scalar | None = None
    kind: Literal["view"] = field(default="view", repr=False)


@dataclass(frozen=True)
class Concat:
    """Its operands, one after another along `dim`."""

    dim: int
    kind: Literal["concat"] = field(default="concat", repr=False)


@dataclass(frozen=True)
class Gather:
    """A view whose index has a `None` for each index tensor. Operands `(source, *indices)`.

    Index tensors have the result's shape. With `wrap`, negative ones count from the end.
    """

    index: tuple[Size | None, ...]
    wrap: bool = False
    kind: Literal["gather"] = field(default="gather", repr=False)


@dataclass(frozen=True)
class Scatter:
    """Operands `(base, updates, *indices)`: `base`, with `updates[i]` put at, or combined into, `index(i)`.

    The axes and the index tensors range over the shape of `updates`; otherwise `index` is as in `Gather`.
    """

    index: tuple[Size | None, ...]
    combine: Combiner | None = None
    wrap: bool = False
    kind: Literal["scatter"] = field(default="scatter", repr=False)


@dataclass(frozen=True)
class Reduce:
    """Reduces the sorted `dims` to extent 1. NaN wins; `argmax` and `argmin` give the first place."""

    function: Combiner | Literal["argmax", "argmin"]
    dims: tuple[int, ...]
    kind: Literal["reduce"] = field(default="reduce", repr=False)


@dataclass(frozen=True)
class Scan:
    """An inclusive scan. A `linear` one of `(a, b)` is `h[t] = a[t] * h[t - 1] + b[t]`, from `b[0]`."""

    function: Combiner | Literal["logsumexp", "linear"]
    dim: int
    kind: Literal["scan"] = field(default="scan", repr=False)


@dataclass(frozen=True)
class Argsort:
    """The indices of a stable sort, with NaN as the largest value.

    A node that is shorter along `dim` than its operand has only the first ones: a top-k.
    """

    # Capture sorts a line of up to this length whole, since a part of the order costs as much.
    ALWAYS_WHOLE: ClassVar[int] = 512

    dim: int
    descending: bool = False
    kind: Literal["argsort"] = field(default="argsort", repr=False)


class MatmulLike:
    """The ops that are laid out and run as a matmul."""


@dataclass(frozen=True)
class Matmul(MatmulLike):
    """`[*batch, m, k] @ [*batch, k, n]`, summed in at least float32. Integers are summed exactly.

    With `fast_accumulation`, operands that were FP8 may be summed in the tensor cores' own 14 bits or so.
    """

    fast_accumulation: bool = field(default=False, repr=False)
    kind: Literal["matmul"] = field(default="matmul", repr=False)


@dataclass(frozen=True)
class GroupedMatmul:
    """`result[i] = x[i] @ weights[groups[i]]`, as in a mixture of experts. The rows may come in any order.

    Operands `(x, weights, groups)`: `[m, k]`, `[count, k, n]`, and `[m]` integers from 0 to `count - 1`.
    """

    kind: Literal["grouped_matmul"] = field(default="grouped_matmul", repr=False)


class ConvolutionLike:
    """The ops with operands `(input, weight)`, shaped as for `aten.convolution`. A bias is a separate add."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    end_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    transposed: bool = False
    output_padding: tuple[int, ...] = ()


@dataclass(frozen=True)
class Convolution(ConvolutionLike):
    """As `aten.convolution`."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    transposed: bool = False
    output_padding: tuple[int, ...] = ()
    kind: Literal["convolution"] = field(default="convolution", repr=False)

    @property
    def end_padding(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.padding


@dataclass(frozen=True)
class Term:
    """One line of a function of a scalar. Operand 0 is the argument, and `n` is the `n`-th line's result."""

    function: PointwiseFunction | Literal["constant"]
    operands: tuple[int, ...] = ()
    value: Scalar = 0.0


class AttentionLike:
    """The ops that are laid out and run as attention. `Attention` says what the settings mean."""

    scale: float = 1.0
    causal: bool = False
    masked_rows: Literal["zero", "nan"] = "zero"
    score: tuple[Term, ...] = ()
    softmax: bool = False
    fp8_probabilities: bool = False


@dataclass(frozen=True)
class Attention(AttentionLike):
    """`softmax(q @ kᵀ * scale) @ v`. Operands `(q, k, v[, mask])`, each `[batch, heads, length, width]`.

    `k` and `v` may have fewer heads, each serving consecutive query heads. The mask is
    `[batch, heads, queries, keys]`: true where a bool one attends, and otherwise added to the scaled scores.
    With `causal`, query `i` sees keys up to `i`. `masked_rows` is the result of a query that sees no key.

    `score` is applied to the scaled scores, before any mask. Without `softmax` those are the weights: hidden
    ones are zero, and a float mask multiplies them. With `fp8_probabilities`, a kernel may round the
    softmax's weights to E4M3.
    """

    scale: float = 1.0
    causal: bool = False
    masked_rows: Literal["zero", "nan"] = "zero"
    score: tuple[Term, ...] = ()
    softmax: bool = True
    fp8_probabilities: bool = field(default=False, repr=False)
    kind: Literal["attention"] = field(default="attention", repr=False)


@dataclass(frozen=True)
class PagedAttention:
    """Causal attention over a paged KV cache. Operands `(q, k, v, table, rows, positions[, sinks])`.

    `q` is `[tokens, heads, width]`, and `k` and `v` are `[kv heads, slots, width]`. Key `j` of row `r` is in
    slot `j % page_size` of page `table[r, j // page_size]`. Token `t` sees the keys of row `rows[t]` up to
    `positions[t]`, or only the last `window` of those. All three indices are clamped into their ranges.
    `k` and `v` have the type of `q`, or are both E4M3.

    A scaled score `s` becomes `soft_cap * tanh(s / soft_cap)`. `sinks` has one more score for each head,
    which takes part in the softmax and has no value. One that `prefetches` has a last operand that does not
    affect the result: a weight for its kernel to bring into L2.
    """

    scale: float
    page_size: int
    window: int | None = None
    soft_cap: float | None = None
    prefetches: bool = False
    kind: Literal["paged_attention"] = field(default="paged_attention", repr=False)


@dataclass(frozen=True)
class Recurrent:
    """One direction of a recurrent layer. Operands `(projected, initial, weight_hh, bias_hh)`.

    `projected` is `[steps, batch, gates * hidden]`: the input projection with its bias, in PyTorch's gate
    order. The state is `h`, or for an LSTM `h` and `c` side by side. `initial` is `[batch, state]`, and the
    result, `[steps, batch, state]`, is the state after each step.

    In a stack of `layers`, each later layer projects the `h` of the one before by two more operands,
    `weight_ih` and `bias_ih`. The layers' rows of weights and biases, and their states, follow each other.
    """

    cell: Literal["tanh", "relu", "gru", "lstm"]
    reverse: bool = False
    layers: int = 1
    kind: Literal["recurrent"] = field(default="recurrent", repr=False)


class Stateful:
    """The ops that carry a state along sequences of tokens. Operands `(*leading[, states[, spans]])`.

    One `gives` either each token's output or the states afterwards. Two that differ only in that run as one
    step, which updates the states in place. Without `states`, each sequence starts from zeros.

    Sequence `i` is row `i` of the batch, and has `states[i]`. With `spans`, the batch is one row of packed
    sequences. Each `(row, start, end, resumes)` there names some tokens and their row of the states, which is
    taken for zeros unless it `resumes`. The spans cover the tokens in order, the empty ones come last, and no
    two others share a row.
    """

    gives: Literal["outputs", "states"]

    @property
    def leading(self) -> int:
        raise NotImplementedError


@dataclass(frozen=True)
class LinearAttention(Stateful):
    """The recurrence of Mamba, Mamba-2 and gated delta nets. Leading `(q, k, v, strengths, gates, rates)`.

        S = exp(gates[t] * rates) * S
        S = S + outer(k[t], strengths[t] * (v[t] - k[t] @ S if delta else v[t]))
        outputs[t] = scale * q[t] @ S

    `q` and `k` are `[batch, tokens, groups, keys]`, and `v` is `[batch, tokens, heads, values]`. Each group
    serves consecutive heads. `strengths` is `[batch, tokens, heads]`. `gates` adds a dimension to that, and
    `rates` is `[heads, keys]`; in either, one element may stand for all the keys. With an `epsilon`, `q` and
    `k` are first divided by `sqrt(sum(x²) + epsilon)`.

    A `gated` one also has `skips`, of `[heads]`, and a `z` of the type of `v`. Its outputs are
    `(outputs + skips * v) * silu(z)`.

    A row of the states has the elements of `[heads, values, keys]`, or if `keys_first` of
    `[heads, keys, values]`. Where `v` is bfloat16 and there are several tokens, a kernel may round the
    operands of its products to that type, though not the state that it carries.
    """

    delta: bool = False
    scale: float = 1.0
    epsilon: float | None = None
    keys_first: bool = False
    gated: bool = False
    gives: Literal["outputs", "states"] = "outputs"
    kind: Literal["linear_attention"] = field(default="linear_attention", repr=False)

    @property
    def leading(self) -> int:
        return 8 if self.gated else 6


@dataclass(frozen=True)
class ShortConvolution(Stateful):
    """A causal depthwise convolution along the tokens, and perhaps a SiLU. Leading `(x, weight, bias)`.

    Those are `[batch, tokens, channels]`, `[channels, taps]` and `[channels]`. The states are
    `[rows, channels, kept]`: the last inputs, oldest first. That is at least `taps - 1` of them, and `taps`
    where no states are given.
    """

    silu: bool = False
    gives: Literal["outputs", "states"] = "outputs"
    kind: Literal["short_convolution"] = field(default="short_convolution", repr=False)

    @property
    def leading(self) -> int:
        return 3


@dataclass(frozen=True)
class Foreign:
    """A fallback op: what the others cannot express, as calls of PyTorch's operators.

    `reference/foreign.py` defines `code`.
    """

    function: str
    code: str
    kind: Literal["foreign"] = field(default="foreign", repr=False)


# The ops below come from the lowering passes, and never from capture. Each is a class of its own, so that no
# pass can take it for the plain op that it replaced.


@dataclass(frozen=True)
class Materialize:
    """Its operand's values, kept in memory in row-major order. Layout assignment turns it into a buffer."""

    kind: Literal["materialize"] = field(default="materialize", repr=False)


@dataclass(frozen=True)
class InlinedReduce(Reduce):
    """A `Reduce` of a row's few partial results, which each step that needs it computes for itself."""

    kind: Literal["inlined_reduce"] = field(default="inlined_reduce", repr=False)  # type: ignore[assignment]


@dataclass(frozen=True)
class RmsNormMatmul(MatmulLike):
    """A `Matmul` in which each row of the first operand is divided by `sqrt(mean(row²) + epsilon)`."""

    epsilon: float
    kind: Literal["rmsnorm_matmul"] = field(default="rmsnorm_matmul", repr=False)


@dataclass(frozen=True)
class ScaledMatmul(MatmulLike):
    """`(a @ b) * scales + shifts`. Operands `(a, b, scales[, shifts])`, the last two of the result's shape.

    Those are float32, and the epilogue computes them. Only the result need lie in the range of its type.
    """

    kind: Literal["scaled_matmul"] = field(default="scaled_matmul", repr=False)


@dataclass(frozen=True)
class RoutedMatmul(GroupedMatmul):
    """A `GroupedMatmul` in which each row of `x` serves `repeat` rows of the result.

    If it `interleaves`, runs of 8 columns come from the first and the second half of the weights in turn.
    `groups` may be a matrix, which is read row by row.
    """

    repeat: int = 1
    interleaves: bool = False
    kind: Literal["routed_matmul"] = field(default="routed_matmul", repr=False)  # type: ignore[assignment]


@dataclass(frozen=True)
class PackedRoutedMatmul(RoutedMatmul):
    """A `RoutedMatmul` with quantised weights. Operands `(x, codes, groups[, table])`.

    `codes[g]` and `table[g]` are as those of a `PackedMatmul`. It never `interleaves`, since packing can.
    """

    weights: WeightFormat = field(kw_only=True)
    kind: Literal["packed_routed_matmul"] = field(default="packed_routed_matmul", repr=False)  # type: ignore[assignment]


SCALE_BLOCK = 128


@dataclass(frozen=True)
class NarrowMatmul(MatmulLike):
    """`[m, k] @ [k, n]` of two E4M3 or two int8 operands, as a float of the node's type.

    Two more operands are float32 scales for each `SCALE_BLOCK` of K. The first is `[m, k / 128]`. The second
    is `[n / 128, 2, k / 128]`: a block of columns has one scale for its even runs of 8, and one for its odd
    runs, which differ only where it is `interleaved`, as the two weights of a gated activation are.
    """

    fast_accumulation: bool = False
    interleaved: bool = False
    kind: Literal["narrow_matmul"] = field(default="narrow_matmul", repr=False)


@dataclass(frozen=True)
class PackedMatmul(MatmulLike):
    """`[m, k]` in 16 bits times weight-only quantised weights, as a float of the node's type.

    Operands `(a, codes[, table])`, the last two as `[k-tiles, strips, elements]`: see `packed_weights.py`.
    """

    weights: WeightFormat
    kind: Literal["packed_matmul"] = field(default="packed_matmul", repr=False)


@dataclass(frozen=True)
class NarrowAttention(AttentionLike):
    """`Attention` of E4M3 codes, with no mask. Operands `(q, k, vᵀ, scales)`.

    `vᵀ` is `[batch, heads, width, places]`, with the key `key_at(place)` at each, or else zero. `scales` is
    `[batch, query heads, 2]`: a factor for the scores, and one for the result.
    """

    scale: float = 1.0
    causal: bool = False
    kind: Literal["narrow_attention"] = field(default="narrow_attention", repr=False)

    softmax = fp8_probabilities = True

    @staticmethod
    def key_at(place: Size) -> Size:
        return place // 16 * 16 + place // 2 % 2 * 8 + place // 4 % 4 * 2 + place % 2


@dataclass(frozen=True)
class BackToBackGemm(AttentionLike):
    """`score(x @ w1 + bias) @ w2`, whose hidden layer stays on chip.

    Operands `(x, w1ᵀ, w2)` or `(x, w1ᵀ, w2, bias)`, in the places and shapes of attention's q, k, v and mask.
    """

    score: tuple[Term, ...] = ()
    kind: Literal["b2b_gemm"] = field(default="b2b_gemm", repr=False)


@dataclass(frozen=True)
class LoweredConv(ConvolutionLike):
    """A convolution in the form that kernels take: not transposed, and with a padding for each end.

    Either padding may be negative. In one that `has_gaps`, a weight of -0.0 stands for no tap: a kernel lets
    no NaN or infinity through it.
    """

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    end_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    has_gaps: bool = False


@dataclass(frozen=True)
class ImplicitGemmConv(LoweredConv):
    """A GEMM for each group, whose first operand the kernel gathers from a channels-last input."""

    kind: Literal["implicit_gemm"] = field(default="implicit_gemm", repr=False)


@dataclass(frozen=True)
class DirectConv(LoweredConv):
    """A convolution that computes its input where it reads it, in any layout."""

    kind: Literal["direct_convolution"] = field(default="direct_convolution", repr=False)


@dataclass(frozen=True)
class DepthwiseConv(LoweredConv):
    """A convolution with one filter for each channel, of a channels-last input."""

    kind: Literal["depthwise_convolution"] = field(default="depthwise_convolution", repr=False)


Source: TypeAlias = Input | Weight | Random
# The ops that sum products, and so may run on tensor cores.
Contraction: TypeAlias = (
    MatmulLike | GroupedMatmul | ConvolutionLike | AttentionLike | PagedAttention | Recurrent
)
Op: TypeAlias = Annotated[
    Source | Full | Iota | Pointwise | Cast | View | Concat | Gather | Scatter | Reduce | Scan | Argsort
    | Matmul | GroupedMatmul | Convolution | Attention | PagedAttention | Recurrent | Foreign
    | LinearAttention | ShortConvolution
    | Materialize | RmsNormMatmul | RoutedMatmul | NarrowMatmul | PackedMatmul | NarrowAttention
    | PackedRoutedMatmul | BackToBackGemm | ImplicitGemmConv | DirectConv | DepthwiseConv | InlinedReduce
    | ScaledMatmul,
    Field(discriminator="kind"),
    BeforeValidator(upgrade_op),
]  # fmt: skip


def family_of(op: Op) -> str:
    """The kind of `op`, or for a lowered one the kind of the op that it is run as."""
    families = {
        MatmulLike: "matmul",
        RoutedMatmul: "grouped_matmul",
        ConvolutionLike: "convolution",
        AttentionLike: "attention",
    }
    return next((kind for family, kind in families.items() if isinstance(op, family)), op.kind)
