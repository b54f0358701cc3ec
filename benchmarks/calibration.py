"""Calibrates the numeric rule: the margins of honest builds and of faulty ones, in each precision.

    python benchmarks/calibration.py [--device cuda] [--precision bf16 ...]

A margin is an error over its bound. Each build shows its worst over all draws, steps and probes, and the
check that saw it. The rule rejects a build whose margin is above 1.
"""

import argparse
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn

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
        return self.down(nn.functional.gelu(self.up(self.norm(x)))) + 0.003 * x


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


def verify_all(
    captured: Capture, plan: Plan, edits: Mapping[str, tuple[str, str]]
) -> dict[str, Verification]:
    device, arch = captured.program.device, plan.target.arch
    steps = {name: step_source(plan, step) for name, step in plan.by_source.items()}
    with tempfile.TemporaryDirectory() as folder, Judge(captured, device, seed=0) as judge:
        jobs = []
        for number, (name, (pattern, replacement)) in enumerate(edits.items()):
            found = {name: text for name, text in steps.items() if pattern and re.search(pattern, text)}
            assert found or not pattern, f"the generated source has no place for: {name}"
            changed = {
                f: re.sub(pattern, replacement, x).replace("struct Body {", HELPERS) for f, x in found.items()
            }
            src = write_sources(plan, steps | changed, Path(folder, str(number)))
            jobs.append(LibraryJob(src, None, arch, "gpu" if device.type == "cuda" else "host"))
        manifest, results = describe(captured.graph, captured.signature, arch), {}
        for name, library in zip(edits, compile_libraries(jobs), strict=True):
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=list(PRECISIONS), nargs="+", default=list(PRECISIONS))
    arguments = parser.parse_args()
    target = planning_target(torch.device(arguments.device))
    for precision in arguments.precision:
        dtype, tf32 = PRECISIONS[precision]
        options = ProgramOptions(device=arguments.device, dtype=dtype, tf32=tf32)
        torch.manual_seed(0)
        captured = capture(Program.from_module(Block(), [torch.randn(48, 1024)], options=options))
        plan = make_plan(captured.graph, target)
        heavy_ops = {source: plan.heavy_op(step) for source, step in plan.by_source.items()}
        matmuls = [
            source
            for source, heavy_op in heavy_ops.items()
            if heavy_op and isinstance(heavy_op.op, ops.MatmulLike)
        ]
        plan = with_strategies(plan, dict.fromkeys(matmuls, CublasLtGemm()))
        results = verify_all(captured, plan, {"honest block": ("", ""), **faults(precision)})
        for name, overrides in PROGRAMS.items():
            path = Path(__file__).parents[1] / f"programs/{name}.py"
            captured = capture(load_program(path, options.model_copy(update={"overrides": overrides})))
            results |= verify_all(captured, make_plan(captured.graph, target), {f"honest {name}": ("", "")})
        for name, verification in results.items():
            print(precision, name, cell(verification), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
