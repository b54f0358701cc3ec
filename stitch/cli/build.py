"""`stitch build`."""

from pathlib import Path
from typing import Annotated

import typer

from stitch.cli import options as shared
from stitch.cli.output import finish, working
from stitch.startup import import_tracer, long_lived_imports, starting_gpu

Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="DIR", help="Default: build/ and the program's name.")
]


def build(
    program: shared.Program,
    output: Output = None,
    arch: shared.Arch = None,
    weights: shared.Weights = None,
    budget: shared.Budget = None,
    kernels: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Your own kernels, which race the generator's.")
    ] = None,
    llm: shared.Llm = None,
    base_url: shared.BaseUrl = None,
    api_key_env: shared.ApiKeyEnv = None,
    llm_config: shared.LlmConfig = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from an interrupted build.")] = False,
    profile: Annotated[bool, typer.Option(help="Run Nsys and NCU.")] = True,
    timing: shared.Timing = True,
    peers: shared.Peers = True,
    max_autotune: shared.MaxAutotune = False,
    frozen_peers: shared.FrozenPeers = False,
    cache: Annotated[bool, typer.Option(help="Reuse earlier builds' results and tuning.")] = True,
    allow_fallback: shared.AllowFallback = False,
    disable_passes: shared.DisablePass = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    tf32: shared.Tf32 = None,
    mode: shared.Mode = shared.ModeName.EVAL,
    assignments: shared.Set = None,
    no_sandbox: shared.NoSandbox = False,
    as_json: shared.Json = False,
) -> None:
    """Compile a program into a verified, tuned CUDA extension."""
    with working(as_json, "An earlier build is unchanged. Add --resume to go on from here.") as progress:
        from stitch.agents.llm.config import read_config
        from stitch.driver.options import BuildOptions
        from stitch.verify.client.prespawn import Workers

        options = BuildOptions.of(
            arch=arch,
            budget=budget,
            kernels=kernels,
            profile=profile,
            timing=timing,
            peers=peers,
            max_autotune=max_autotune,
            frozen_peers=frozen_peers,
            cache=cache,
            resume=resume,
            allow_fallback=allow_fallback,
            disable_passes=disable_passes,
            llm=read_config(llm, base_url, llm_config, api_key_env),
        )
        # The worker imports PyTorch while this process does.
        with Workers(device and device.value, timed=options.needs_baselines) as workers:
            with progress.stage("start"), long_lived_imports(), starting_gpu(device and device.value):
                from stitch.driver import build as builder
                from stitch.frontend.program.load import load_program
            with progress.stage("load", program.name):
                loaded = load_program(
                    program, shared.program_options(device, dtype, tf32, mode, assignments, weights, quantize)
                )
            with progress.stage("start", "the tracer"):
                import_tracer()
            target = output or Path("build") / program.stem
            report = builder.build(loaded, target, options, progress, workers)
    finish(report, as_json)
