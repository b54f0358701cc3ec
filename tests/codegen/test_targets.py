import pytest

from stitch.planning.machine import Machine
from stitch.planning.planner import make_plan
from tests.planning.test_planner import graph_of
from tests.support import compile_sources, sources_of


@pytest.mark.parametrize(
    ("program", "arch"),
    [
        ("llama_block", "sm_90"),
        ("llama_decode", "sm_80"),
        pytest.param("llama_decode", "sm_90", marks=pytest.mark.slow),
        pytest.param("llama_block", "sm_89", marks=pytest.mark.slow),
        pytest.param("llama_block", "sm_100", marks=pytest.mark.slow),
    ],
)
def test_nvcc_builds_the_device_code_that_the_shim_replaces(program, arch):
    library = compile_sources(sources_of(make_plan(graph_of(program), Machine(arch=arch))), arch, "gpu")
    uses_copy_engine = any(
        "DriverEntryPoint" in name for names in library.step_imports.values() for name in names
    )
    assert uses_copy_engine == (arch == "sm_90")
    assert not any("torch" in name or "c10" in name for name in library.imports)
