"""Calibrates the numeric rule: the margins of honest builds and of faulty ones, in each precision.

    python benchmarks/calibration.py [--device cuda] [--precision bf16 ...]

A margin is an error over its bound. Each build shows its worst over all draws, steps and probes, and the
check that saw it. The rule rejects a build whose margin is above 1.
"""

import argparse
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stitch.artifact.manifest import describe
from stitch.frontend.capture import Capture, capture
from stitch.frontend.program.load import Program, ProgramOptions, load_program
from stitch.ir import ops
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.registry import step_source
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import write_sources
from stitch.schedule.plan import Plan
from stitch.target.measure import planning_target
from stitch.toolchain.library import CompileError, LibraryJob, compile_libraries
from stitch.verify.results import Verification
from stitch.verify.verifier import Candidate, Judge

# The text of each source file.
Steps = dict[str, str]

PRECISIONS = {
    "fp32": ("fp32", False),
    "tf32": ("fp32", True),
    "fp16": ("fp16", False),
    "bf16": ("bf16", False),
}
# The bits of precision that each type would have if it were one step narrower.
NARROWER = {"fp32": 11, "tf32": 8, "fp16": 8, "bf16": 4}
PROGRAMS = {
    "gpt2_block": {
        "batch_size": 2,
        "max_batch_size": 4,
        "seq_len": 48,
        "max_seq_len": 96,
        "width": 256,
        "heads": 4,
    },
    "llama_block": {
        "seq_len": 48,
        "max_seq_len": 160,
        "width": 512,
        "heads": 4,
        "kv_heads": 2,
        "mlp_width": 1024,
    },
}
# Faults of quantised kernels. Most change only a constant or an index of the model.
FAULTS = {
    "fp8": ("the next channel's scale", "activation scales 1.5% off", "saturation at 416"),
    "int8": ("the next channel's scale", "activations truncated", "saturation at 120", "zero point off by 1"),
    "int4": ("the next channel's scale", "zero point off by 1", "groups shifted by 1", "nibbles swapped"),
}
GROUP = 64
HELPERS = """
template <int kBits> STITCH_DEVICE float cut(float x) {
  return __uint_as_float((__float_as_uint(x) + (1u << (23 - kBits))) & (~0u << (24 - kBits)));
}
struct CoarseSum : Sum<float> {
  STITCH_DEVICE static float combine(float a, float b) { return cut<8>(a + b); }
};
struct Body {"""


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(1024), nn.Linear(1024, 512), nn.Linear(512, 1024)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.norm(x)))) + 0.003 * x


class QuantizedLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, kind: str, fault: str) -> None:
        super().__init__()
        self.kind, self.fault = kind, fault
        weight = torch.randn(outputs, inputs) / inputs**0.5
        if kind == "int4":
            groups = weight.unflatten(1, (-1, GROUP))
            scale = (groups.amax(-1) - groups.amin(-1)) / 15
            zero = (-groups.amin(-1) / scale).round()
            codes = (groups / scale[..., None] + zero[..., None]).round().clamp(0, 15).flatten(1).byte()
            self.register_buffer("codes", codes[:, ::2] | codes[:, 1::2] << 4)
            self.register_buffer("zero", zero.byte())
            self.register_buffer("scale", scale.bfloat16())
        else:
            scale = weight.abs().amax(1, keepdim=True) / (448 if kind == "fp8" else 127)
            codes = (
                (weight / scale).to(torch.float8_e4m3fn) if kind == "fp8" else (weight / scale).round().char()
            )
            self.register_buffer("codes", codes)
            self.register_buffer("scale", scale)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.scale.roll(int(self.fault == "the next channel's scale"), 0)
        y: Tensor = getattr(self, self.kind)(x, scale)
        return y.to(x.dtype)

    def either(self, fault: str, wrong: float, right: float) -> float:
        return wrong if self.fault == fault else right

    def fp8(self, x: Tensor, scale: Tensor) -> Tensor:
        step = x.abs().amax(1, keepdim=True).float().clamp_min(1e-12) / 448
        limit, gain = (
            self.either(
                "saturation at 416", 416, 440
            ),  # It rounds to 448, at which a pass would drop the clamp.
            self.either("activation scales 1.5% off", 1.015, 1.001),
        )
        codes = (x / (step * gain)).clamp(-limit, limit).to(torch.float8_e4m3fn)
        return torch._scaled_mm(codes, self.codes.t(), step, scale.t().contiguous(), out_dtype=x.dtype)

    def int8(self, x: Tensor, scale: Tensor) -> Tensor:
        """Its activations have a zero point of 3."""
        step = x.abs().amax(1, keepdim=True).float().clamp_min(1e-12) / 124
        rounding = torch.trunc if self.fault == "activations truncated" else torch.round
        codes = rounding(x / step) + self.either("zero point off by 1", 4, 3)
        codes = codes.clamp(-128, self.either("saturation at 120", 120, 127)).char()
        return (torch._int_mm(codes, self.codes.t()) - 3 * self.codes.sum(1)) * step * scale.t()

    def int4(self, x: Tensor, scale: Tensor) -> Tensor:
        nibbles = [self.codes & 15, self.codes >> 4]
        codes = torch.stack(nibbles[:: -1 if self.fault == "nibbles swapped" else 1], -1).flatten(1)
        zero, scale = (
            y.repeat_interleave(GROUP, 1).roll(int(self.fault == "groups shifted by 1"), 1)
            for y in (self.zero.to(x.dtype) + self.either("zero point off by 1", 2, 1), scale)
        )
        return F.linear(x, (codes.to(x.dtype) - zero) * scale)


class QuantizedMlp(nn.Module):
    """In bfloat16, for inputs of 256. Its weights are the same whatever the fault."""

    def __init__(self, kind: str, fault: str = "") -> None:
        super().__init__()
        torch.manual_seed(0)
        self.norm = nn.RMSNorm(256, dtype=torch.bfloat16)
        self.up, self.down = QuantizedLinear(256, 512, kind, ""), QuantizedLinear(512, 256, kind, fault)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


def faults(precision: str) -> dict[str, tuple[str, str]]:
    """Each is a pattern in the generated steps, and its replacement."""
    narrowed = f"elementwise([](float v) {{ return cut<{NARROWER[precision]}>(v); }}, op::gelu(\\1))"
    return {
        "epsilon 1e-6 for 1e-5": (r"1e-05f", "1e-06f"),
        "tanh GELU for erf": (r"op::gelu\(", "op::gelu_tanh("),
        "last of 1024 terms dropped": (r"\.k = 1024", ".k = 1023"),
        "0.3% branch dropped": (r"0\.003\d*f", "0.0f"),
        "norm summed in bf16": (r"Partial<Sum<float>", "Partial<CoarseSum"),
        "activations a type narrower": (r"op::gelu\((\w+)\)", narrowed),
    }


def steps_of(plan: Plan) -> Steps:
    return {name: step_source(plan, step) for name, step in plan.by_source.items()}


def edited(steps: Steps, pattern: str, replacement: str) -> Steps:
    found = {name: text for name, text in steps.items() if re.search(pattern, text)}
    assert found, f"the generated source has no place for {pattern}"
    return steps | {
        f: re.sub(pattern, replacement, x).replace("struct Body {", HELPERS) for f, x in found.items()
    }


def verify_all(captured: Capture, plan: Plan, variants: Mapping[str, Steps]) -> dict[str, Verification]:
    device, arch = captured.program.device, plan.target.arch
    with tempfile.TemporaryDirectory() as folder, Judge(captured, device, seed=0) as judge:
        jobs = []
        for number, steps in enumerate(variants.values()):
            src = write_sources(plan, steps, Path(folder, str(number)))
            jobs.append(LibraryJob(src, None, arch, "gpu" if device.type == "cuda" else "host"))
        manifest, results = describe(captured.graph, captured.signature, arch), {}
        for name, library in zip(variants, compile_libraries(jobs), strict=True):
            if isinstance(library, CompileError):
                raise library
            # So that a faulty build goes on past its first failure.
            with patch("stitch.verify.numerics.tolerance.MAX_MARGIN", 1e30):
                results[name] = judge.verify(Candidate(library.path, manifest, plan))
    return results


def cell(verification: Verification) -> str:
    if verification.problems:
        return f"∞ ({verification.problems[0].id})"
    worst = max(verification.checks, key=lambda check: check.margin or 0)
    return f"{worst.margin:.3g} ({worst.id})"


def calibrate_floats(precision: str, device: torch.device) -> dict[str, Verification]:
    target, (dtype, tf32) = planning_target(device), PRECISIONS[precision]
    options = ProgramOptions(device=device.type, dtype=dtype, tf32=tf32)
    torch.manual_seed(0)
    captured = capture(Program.from_module(Block(), [torch.randn(48, 1024)], options=options))
    plan = make_plan(captured.graph, target)
    heavy_ops = {source: plan.heavy_op(step) for source, step in plan.by_source.items()}
    matmuls = [source for source, x in heavy_ops.items() if x and isinstance(x.op, ops.MatmulLike)]
    plan = with_strategies(plan, dict.fromkeys(matmuls, CublasLtGemm()))
    honest = steps_of(plan)
    faulty = {name: edited(honest, *edit) for name, edit in faults(precision).items()}
    results = verify_all(captured, plan, {"honest block": honest, **faulty})
    return results | honest_programs(PROGRAMS, options)


def calibrate_quantized(kind: str, device: torch.device) -> dict[str, Verification]:
    """A faulty model's steps are judged by the honest model's plan if they fit it, and else by their own."""
    target, x = planning_target(device), torch.randn(32, 256, generator=torch.Generator().manual_seed(0))
    captured, *faulty = (
        capture(Program.from_module(QuantizedMlp(kind, fault).to(device), [x.to(device, torch.bfloat16)]))
        for fault in ("", *FAULTS[kind])
    )
    plan = make_plan(captured.graph, target)
    results = verify_all(captured, plan, {"honest MLP": steps_of(plan)})
    for fault, other in zip(FAULTS[kind], faulty, strict=True):
        own = make_plan(other.graph, target)
        is_alike = [(x.source, x.reads, x.writes) for x in own.by_name.values()] == [
            (x.source, x.reads, x.writes) for x in plan.by_name.values()
        ]
        results |= verify_all(captured, plan if is_alike else own, {fault: steps_of(own)})
    return results


def honest_programs(names: Iterable[str], options: ProgramOptions) -> dict[str, Verification]:
    results, target = {}, planning_target(torch.device(options.device))
    for name in names:
        path = Path(__file__).parents[1] / f"programs/{name}.py"
        captured = capture(load_program(path, options.model_copy(update={"overrides": PROGRAMS[name]})))
        plan = make_plan(captured.graph, target)
        results |= verify_all(captured, plan, {f"honest {name}": steps_of(plan)})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--precision", choices=[*PRECISIONS, *FAULTS], nargs="+", default=[*PRECISIONS, *FAULTS]
    )
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    for precision in arguments.precision:
        if precision in PRECISIONS:
            results = calibrate_floats(precision, device)
        else:
            options = ProgramOptions(device=device.type, dtype="bf16", quantize=precision)
            results = calibrate_quantized(precision, device) | honest_programs(["llama_block"], options)
        for name, verification in results.items():
            print(precision, name, cell(verification), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
