"""Has nvcc compile every kernel for each of its targets, since on a CPU host twins stand in for most."""

import subprocess

import pytest

from stitch.kernels.registry import candidates, kernels, step_source
from stitch.planning.planner import with_strategies
from stitch.target.spec import Target
from stitch.toolchain.recipes import toolchain_for
from tests.snapshots.cases import NAMES
from tests.snapshots.test_snapshots import PORTABLE, plan_of

# It calls into the process's Python, and tests/driver/test_fallbacks.py builds it.
CALLBACK = "pytorch"
# They are offered only where torch has cuDNN, and tests/kernels/test_cudnn.py compiles them there.
CUDNN = {"cudnn_attention", "cudnn_convolution"}
SUPERSEDED = {"sm_90": ["sm80_packed"]}


def kernels_for(arch):
    able = (name for name, kernel in kernels().items() if Target(arch=arch).has(*kernel.features))
    return {name for name in able if kernels()[name].is_generated} - {
        CALLBACK,
        *CUDNN,
        *SUPERSEDED.get(arch, ()),
    }


def one_step_of_each_kernel(arch):
    found = {}
    for name in (
        NAMES if arch == "sm_90" else [*PORTABLE, "short_attention", "indexing", "mamba2_block", "vocabulary"]
    ):
        plan = plan_of(name, arch)
        for step in plan.by_source.values():
            kind = getattr(plan.heavy_op(step), "op", None)
            for option in candidates(plan, step):
                key = (option.strategy.name, kind and kind.kind)
                if key not in found and option.strategy.name not in CUDNN:
                    changed = with_strategies(plan, {step.source: option.strategy})
                    found[key] = step_source(changed, changed.by_name[step.name])
    return found


@pytest.mark.parametrize(
    "arch", ["sm_90", "sm_80", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sm_89", "sm_100"))]
)
def test_nvcc_compiles_every_kernel(arch, tmp_path):
    sources = one_step_of_each_kernel(arch)
    assert {name for name, _ in sources} == kernels_for(arch)
    # As one file, so that the headers are read once.
    lines = [line for text in sources.values() for line in text.splitlines()]
    parts = [*dict.fromkeys(line for line in lines if line.startswith("#include"))]
    parts += [f"namespace step_{number} {{\n{text}}}" for number, text in enumerate(sources.values())]
    (tmp_path / "all.cu").write_text("\n".join(parts))
    command = [*toolchain_for(arch, "gpu", sanitize=False).device.command, "-c", "all.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Potential Performance Loss" not in done.stderr + done.stdout
