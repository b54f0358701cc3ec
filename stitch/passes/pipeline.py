"""The one list of passes, in the order in which they run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from stitch.ir.graph import Graph
from stitch.passes.canonical.assignments import concatenate_assignments
from stitch.passes.canonical.constant_fold import fold_constants
from stitch.passes.canonical.cse import merge_common_subexpressions
from stitch.passes.context import PassContext
from stitch.passes.lower.b2b_gemm import fuse_back_to_back_gemms
from stitch.passes.lower.conv import choose_direct_convolutions, lower_convolutions, share_channels_last
from stitch.passes.lower.conv_grouped import choose_grouped_convolutions
from stitch.passes.lower.conv_prologue import fuse_convolution_inputs
from stitch.passes.lower.decompose import decompose_heavy_ops, write_out_tiny_matmuls
from stitch.passes.lower.defer_norms import defer_norms
from stitch.passes.lower.grouped_matmul import decompose_grouped_matmuls
from stitch.passes.lower.merge_projections import merge_projections
from stitch.passes.lower.pad_gemms import pad_gemms
from stitch.passes.lower.prefetch_weights import prefetch_weights
from stitch.passes.lower.reorder_columns import reorder_columns
from stitch.passes.lower.rmsnorm_gemm import fuse_rmsnorms
from stitch.passes.lower.routed_gemm import route_grouped_matmuls
from stitch.passes.lower.split_reduction import split_reductions
from stitch.passes.lower.stack_rnn import stack_recurrent_layers
from stitch.passes.lower.swap_halves import swap_halves
from stitch.passes.lower.top_k_softmax import softmax_after_top_k
from stitch.passes.quantized.attention import lower_fp8_attention
from stitch.passes.quantized.gemms import lower_quantized_gemms
from stitch.passes.quantized.int8_matmuls import float_integer_matmuls
from stitch.passes.quantized.per_call import dequantize_per_call
from stitch.passes.reassociate.fold_affine import OneScaleAndShift
from stitch.passes.reassociate.functions import CheaperFunctions
from stitch.passes.reassociate.moments import MomentsOfParts
from stitch.passes.reassociate.parallel_branches import ParallelBranches
from stitch.passes.reassociate.pool_first import PoolFirst
from stitch.passes.reassociate.shifted_scan import ShiftedScan
from stitch.passes.reassociate.slice_pushdown import NeededSlices
from stitch.passes.reassociate.upsampled_conv import UpsampledConvolution
from stitch.passes.recognize.attention import recognise_attention
from stitch.passes.recognize.causal_mask import recover_causal_masks
from stitch.passes.recognize.gate_recurrence import gate_recurrences
from stitch.passes.recognize.gelu import recognise_gelus
from stitch.passes.recognize.gqa import recover_grouped_heads
from stitch.passes.recognize.linear_scan import recognise_linear_scans
from stitch.passes.recognize.rnn import recognise_recurrences
from stitch.passes.recognize.selective_scan import recognise_selective_scans

Stage = Literal["canonical", "recognize", "reassociate", "lower"]


@dataclass(frozen=True)
class Pass:
    """A named rewrite: `run(graph)`, or `run(graph, context)` if it `needs_context`.

    An `optional` one can be disabled. `gain_without` says why a plan might be faster without it: where such
    a pass changed the graph, the tuner times that plan too.
    """

    name: str
    stage: Stage
    run: Callable[..., Graph]
    summary: str
    needs_context: bool = False
    optional: bool = True
    gain_without: str = ""

    def apply(self, graph: Graph, context: PassContext | None) -> Graph:
        return self.run(graph, context) if self.needs_context else self.run(graph)


_CSE = Pass("cse", "canonical", merge_common_subexpressions, "Computes each value once.", optional=False)

PASSES: tuple[Pass, ...] = (
    Pass("constant_fold", "canonical", fold_constants, "Folds constants and index tensors.", optional=False),
    Pass(
        "assignments",
        "canonical",
        concatenate_assignments,
        "Turns a tensor filled by slices into a concatenation.",
    ),
    _CSE,
    Pass("rnn", "recognize", recognise_recurrences, "Finds RNN, GRU and LSTM cells in unrolled loops."),
    Pass("linear_scan", "recognize", recognise_linear_scans, "Finds linear recurrences in unrolled loops."),
    Pass(
        "selective_scan", "recognize", recognise_selective_scans, "Finds state-space models in linear scans."
    ),
    Pass("gelu", "recognize", recognise_gelus, "Finds a GELU that is written out."),
    Pass("attention", "recognize", recognise_attention, "Finds attention that is written out."),
    Pass(
        "gqa",
        "recognize",
        recover_grouped_heads,
        "Turns repeated K and V heads into grouped-query attention.",
    ),
    Pass("causal_mask", "recognize", recover_causal_masks, "Turns a triangular mask into causal attention."),
    _CSE,
    Pass(
        "gate_recurrence",
        "recognize",
        gate_recurrences,
        "Moves Mamba's skip connection and gate into its recurrence.",
        gain_without="a recurrence's few blocks may compute the gate more slowly than the next kernel's many",
    ),
    Pass(
        "stack_rnn",
        "lower",
        stack_recurrent_layers,
        "Runs stacked recurrent layers at once, as a wavefront.",
        needs_context=True,
        gain_without="a recurrent layer that runs alone has all the SMs",
    ),
    Pass(
        "slice_pushdown",
        "reassociate",
        NeededSlices.run,
        "Computes only the slice that is used, such as the class token's row.",
        needs_context=True,
        gain_without="whole layers share their kernels with the layers before them",
    ),
    Pass(
        "concat_moments",
        "reassociate",
        MomentsOfParts.run,
        "Takes the mean and variance of a concatenation from those of its parts.",
        needs_context=True,
        gain_without="statistics of whole concatenations need fewer launches",
    ),
    Pass(
        "pool_first",
        "reassociate",
        PoolFirst.run,
        "Moves an average pool ahead of a 1x1 convolution.",
        needs_context=True,
        gain_without="a convolution's result may have fewer channels to pool",
    ),
    Pass(
        "parallel_branches",
        "reassociate",
        ParallelBranches.run,
        "Adds up the weights of layers whose results are added, such as a LoRA adapter and its base.",
        needs_context=True,
    ),
    Pass(
        "upsampled_conv",
        "reassociate",
        UpsampledConvolution.run,
        "Folds a nearest-neighbour upsampling into the convolution after it.",
        needs_context=True,
        gain_without="a plain convolution has more kernels and epilogues to choose from",
    ),
    Pass(
        "shifted_scan",
        "reassociate",
        ShiftedScan.run,
        "Moves the zeros before a cumulative sum into its input.",
        needs_context=True,
    ),
    Pass(
        "fold_affine",
        "reassociate",
        OneScaleAndShift.run,
        "Folds a batch norm after a GEMM or convolution into one scale and shift.",
        needs_context=True,
        gain_without="the model's own scales and shifts may suit a library's epilogue",
    ),
    Pass(
        "cheaper_functions",
        "reassociate",
        CheaperFunctions.run,
        "Multiplies by reciprocals, and computes Mish with one exponential.",
        needs_context=True,
        gain_without="the model's own divisions may fuse differently",
    ),
    Pass(
        "b2b_gemm",
        "lower",
        fuse_back_to_back_gemms,
        "Runs a narrow MLP as one back-to-back GEMM.",
        needs_context=True,
        gain_without="two GEMMs have more tiles and epilogues to choose from than a back-to-back GEMM",
    ),
    Pass(
        "share_channels_last",
        "lower",
        share_channels_last,
        "Transposes an input once for all the convolutions and pools that read it.",
        needs_context=True,
    ),
    Pass(
        "grouped_convolutions",
        "lower",
        choose_grouped_convolutions,
        "Gives depthwise and narrowly grouped convolutions to the kernels that tile their input.",
        needs_context=True,
        gain_without="a plain sum or a direct convolution fuses with what makes its input",
    ),
    Pass(
        "convolution_inputs",
        "lower",
        fuse_convolution_inputs,
        "Has a 1x1 convolution compute its own input, such as an image times its gate.",
        needs_context=True,
        gain_without="a GEMM of a stored input has larger tiles",
    ),
    Pass(
        "direct_convolutions",
        "lower",
        choose_direct_convolutions,
        "Gives convolutions with few channels to the direct kernel.",
        needs_context=True,
        gain_without="an implicit GEMM may be faster than a direct convolution",
    ),
    Pass(
        "lower_convolutions",
        "lower",
        lower_convolutions,
        "Turns the other convolutions into implicit GEMMs, im2col or sums.",
        needs_context=True,
        optional=False,
    ),
    Pass("top_k_softmax", "lower", softmax_after_top_k, "Takes a router's softmax after its top-k."),
    Pass(
        "routed_gemm",
        "lower",
        route_grouped_matmuls,
        "Gives a mixture's grouped matmuls to the kernel that gathers its rows.",
        needs_context=True,
    ),
    Pass(
        "grouped_matmul",
        "lower",
        decompose_grouped_matmuls,
        "Writes out a mixture's grouped matmuls as sums, or as GEMMs over tiles of rows.",
        optional=False,
    ),
    Pass(
        "int8_matmuls",
        "lower",
        float_integer_matmuls,
        "Writes a matmul of int8 operands in floats, for the next passes to find.",
    ),
    Pass(
        "decompose",
        "lower",
        decompose_heavy_ops,
        "Writes out the attention and matmuls that no kernel takes.",
        needs_context=True,
        optional=False,
    ),
    Pass(
        "tiny_matmuls",
        "lower",
        write_out_tiny_matmuls,
        "Writes a large batch of tiny matmuls as a sum of products.",
        gain_without="the library's tensor cores may make up for its idle threads",
    ),
    replace(_CSE, stage="lower"),
    Pass("swap_halves", "lower", swap_halves, "Writes RoPE's exchange of halves as one view and a sign."),
    Pass(
        "reorder_columns",
        "lower",
        reorder_columns,
        "Reorders a fused gate or QKV weight, so that what follows can be an epilogue.",
        gain_without="a GEMM with no epilogue can go to the library",
    ),
    Pass(
        "merge_projections",
        "lower",
        merge_projections,
        "Merges the GEMMs of one input, such as Q, K and V, into one.",
        gain_without="separate projections may divide more evenly among the SMs",
    ),
    Pass(
        "quantized_gemms",
        "lower",
        lower_quantized_gemms,
        "Gives matmuls of FP8, int8 or int4 operands to the kernels that read their codes.",
        needs_context=True,
    ),
    Pass(
        "dequantize_per_call",
        "lower",
        dequantize_per_call,
        "Stores only the codes of quantised weights that no such kernel reads.",
    ),
    Pass(
        "fp8_attention",
        "lower",
        lower_fp8_attention,
        "Gives attention that was declared FP8 to the kernel that reads its codes.",
        needs_context=True,
        gain_without="over few keys, attention in 16 bits needs no transposed V",
    ),
    Pass(
        "pad_gemms",
        "lower",
        pad_gemms,
        "Pads the operands of a GEMM whose rows lie off 16-byte boundaries.",
        gain_without="the library reads misaligned operands where they lie",
    ),
    Pass(
        "rmsnorm_gemm",
        "lower",
        fuse_rmsnorms,
        "Moves an RMSNorm into the skinny GEMM after it.",
        needs_context=True,
        gain_without="without its norm, a GEMM rounds as the model does and has less to do",
    ),
    Pass(
        "defer_norms",
        "lower",
        defer_norms,
        "Splits a norm between the epilogues of the GEMMs before and after it.",
        needs_context=True,
        gain_without="beside a norm's own kernel, the GEMMs can go to the library",
    ),
    Pass(
        "split_reduction",
        "lower",
        split_reductions,
        "Splits a long reduction with few results in two, to fill the GPU.",
        needs_context=True,
    ),
    Pass(
        "prefetch_weights",
        "lower",
        prefetch_weights,
        "Has paged attention bring a later GEMM's weight into L2.",
        needs_context=True,
    ),
)

BY_NAME = {each.name: each for each in PASSES}
