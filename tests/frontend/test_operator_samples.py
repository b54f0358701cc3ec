"""PyTorch's own operator samples are right or refused: none is wrong, and none crashes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def outcomes(*entries):
    command = [sys.executable, "-m", "tests.frontend.operator_samples", *entries]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr[-2000:]
    lines = [json.loads(line) for line in finished.stdout.splitlines()]
    assert [line for line in lines if line["outcome"] not in ("right", "refused")] == []
    return {line["entry"]: line["outcome"] for line in lines}


def test_a_few_entries():
    right = ["as_strided", "index_put", "logcumsumexp", "nn.functional.dropout"]
    assert outcomes(*right, "nonzero") == dict.fromkeys(right, "right") | {"nonzero": "refused"}


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_entry():
    assert list(outcomes().values()).count("right") >= 600
