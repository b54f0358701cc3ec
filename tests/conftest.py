import os
from pathlib import Path

import pytest

# Set before any test imports a library that reads them, and inherited by every child process.
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    STITCH_CACHE=os.environ.get("STITCH_TEST_CACHE")
    or str(Path(__file__).parent.parent / "build/test-cache"),
)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.fixtures"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU, and torch sees none")
