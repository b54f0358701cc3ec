"""The arguments and flags that several commands share."""

from __future__ import annotations

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stitch.errors import UsageError
from stitch.workers.process import NO_SANDBOX

if TYPE_CHECKING:
    from stitch.frontend.program.load import ProgramOptions


class DeviceName(StrEnum):
    CUDA = "cuda"
    CPU = "cpu"


class DTypeName(StrEnum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"


class ModeName(StrEnum):
    EVAL = "eval"
    AS_IS = "as-is"


Program = Annotated[
    Path,
    typer.Argument(help="A Python file with Model, get_inputs() and get_init_inputs().", show_default=False),
]
Device = Annotated[
    DeviceName | None,
    typer.Option(help="The GPU where there is one. cpu runs the CUDA source through a shim."),
]
DType = Annotated[DTypeName | None, typer.Option(help="Cast the parameters and floating inputs.")]
Quantize = Annotated[
    str | None,
    typer.Option(
        metavar="fp8|int8|int4",
        help="Narrow the linear layers by one of torchao's recipes. Add ,fp8-attention for attention.",
    ),
]
Tf32 = Annotated[
    bool | None, typer.Option("--tf32/--no-tf32", help="Allow TF32. Default: PyTorch's settings.")
]
Mode = Annotated[ModeName, typer.Option(help="as-is keeps the mode that the program set.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Override a constant of the program.")
]
Weights = Annotated[Path | None, typer.Option(metavar="FILE|FOLDER", help="Safetensors, whole or sharded.")]
Arch = Annotated[str | None, typer.Option(help="The target, such as sm_90. Default: the GPU's, or sm_90.")]
Budget = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="For profiling and tuning. Default: 20. 0 tunes nothing."),
]
Timing = Annotated[bool, typer.Option(help="On a GPU, tune and time. Without, only verify.")]
Peers = Annotated[
    bool, typer.Option(help="Time beside eager and torch.compile. Without, tune and time the build alone.")
]
FrozenPeers = Annotated[
    bool, typer.Option(help="Add torch.compile with Inductor's freezing and cudnn.benchmark to the peers.")
]
MaxAutotune = Annotated[
    bool, typer.Option("--max-autotune", help="Add torch.compile's max-autotune mode to the peers.")
]
Llm = Annotated[str | None, typer.Option(metavar="MODEL", help="A language model for the roles.")]
BaseUrl = Annotated[str | None, typer.Option(metavar="URL", help="Its OpenAI-compatible server.")]
ApiKeyEnv = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The variable with that server's key. Only OpenAI gets OPENAI_API_KEY."
    ),
]
LlmConfig = Annotated[
    Path | None, typer.Option(metavar="FILE", help="YAML: a model for each role, budgets, documents.")
]
AllowFallback = Annotated[
    bool, typer.Option("--allow-fallback", help="Leave unsupported ops in PyTorch, and name them.")
]
DisablePass = Annotated[
    list[str] | None,
    typer.Option("--disable-pass", metavar="NAME", help="Leave out a pass of `stitch plan --list-passes`."),
]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the jobs on this Dask cluster.")]
Json = Annotated[bool, typer.Option("--json", help="Print only the report, as JSON.")]


def _leave_sandbox(context: typer.Context, chosen: bool) -> bool:
    """Turns the sandbox off through the environment, which also reaches workers' own workers."""
    if chosen and os.environ.get(NO_SANDBOX) != "1":
        os.environ[NO_SANDBOX] = "1"
        context.call_on_close(lambda: os.environ.pop(NO_SANDBOX, None))
    return chosen


NoSandbox = Annotated[
    bool,
    typer.Option(
        "--no-sandbox", callback=_leave_sandbox, help="Let candidates write files and reach the network."
    ),
]


def program_options(
    device: DeviceName | None,
    dtype: DTypeName | None,
    tf32: bool | None,
    mode: ModeName,
    assignments: list[str] | None,
    weights: Path | None = None,
    quantize: str | None = None,
) -> ProgramOptions:
    overrides = {}
    for assignment in assignments or []:
        name, equals, value = assignment.partition("=")
        if not equals or not name.strip().isidentifier():
            raise UsageError(f"--set {assignment} is not an assignment.", "Write it as --set batch_size=8.")
        overrides[name.strip()] = value

    from stitch.frontend.program.load import ProgramOptions

    return ProgramOptions.model_validate(
        {
            "device": device and device.value,
            "dtype": dtype and dtype.value,
            "tf32": tf32,
            "mode": mode.value,
            "overrides": overrides,
            "weights": weights,
            "quantize": quantize,
        }
    )
