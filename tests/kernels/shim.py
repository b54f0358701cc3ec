"""Runs the mma.sync attention kernel itself on the CPU, in place of its plain twin."""

from pathlib import Path

import stitch
from stitch.planning.sources import source_files

# These are only named, by the clustered variant.
DEVICE_ONLY = """#include <stitch/step.cuh>
uint32_t shared_address(const void*);
void* __cvta_shared_to_generic(size_t);
constexpr auto cudaFuncAttributeNonPortableClusterSizeAllowed = cudaFuncAttributeMaxDynamicSharedMemorySize;
"""


def without_twin(monkeypatch, strategy):
    real = f'{DEVICE_ONLY}#include "{Path(stitch.__file__).parent}/cuda/stitch/{strategy.header}"'
    twin = f"#include <stitch/{strategy.header}>"
    monkeypatch.setattr(
        "tests.support.sources_of",
        lambda plan: {name: text.replace(twin, real) for name, text in source_files(plan).items()},
    )
