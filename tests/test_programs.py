"""The programs in `programs/`, shrunk with overrides."""

from pathlib import Path

import pytest
import torch

from stitch.frontend.capture import capture
from stitch.frontend.check import check_capture
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.ir import ops
from tests.frontend.helpers import assert_matches_eager, nodes_of
from tests.support import DEVICES

FOLDER = Path(__file__).parents[1] / "programs"
LLAMA = {"width": 64, "heads": 4, "kv_heads": 2}
SMALL = {"width": 32, "heads": 4, "layers": 1}

# The overrides, and the attention that the passes must leave: (causal, has a mask, heads of k).
PROGRAMS = {
    "llama_block": (LLAMA | {"mlp_width": 96, "seq_len": 9}, (True, False, 2)),
    "llama_decode": (LLAMA | {"mlp_width": 96, "cache_len": 12}, (False, True, 2)),
    "gpt2_block": ({"width": 32, "heads": 4, "seq_len": 9}, (True, False, 4)),
    "euler_curve": ({"size": 6, "bins": 4}, None),
    "mlp": ({"input_width": 8, "hidden_width": 16}, None),
    "bert": (SMALL | {"vocabulary": 50, "seq_len": 9}, (False, True, 4)),
    "minilm": (SMALL | {"vocabulary": 50, "seq_len": 9}, (False, True, 4)),
    "gpt2": (SMALL | {"seq_len": 9}, (True, False, 4)),
    "llama_1b": (LLAMA | {"layers": 1, "vocabulary": 50, "seq_len": 9}, (True, False, 2)),
    "vit": (SMALL | {"image_size": 32}, (False, False, 4)),
    "whisper_encoder": (SMALL | {"frames": 20}, (False, False, 4)),
    "resnet50": ({"depths": [1, 1], "widths": [16, 32], "image_size": 32}, None),
}
SLOW = {"bert", "minilm", "gpt2", "vit", "whisper_encoder", "resnet50"}


def test_every_program_is_covered():
    assert {path.stem for path in FOLDER.glob("*.py")} == PROGRAMS.keys()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in PROGRAMS])
def test_a_program_is_captured_with_its_attention(name, device):
    overrides, attention = PROGRAMS[name]
    precision = {"dtype": torch.float32} if name not in ("mlp", "euler_curve") else {}
    options = ProgramOptions(device=device, overrides=overrides | precision, tf32=False)
    captured = capture(load_program(FOLDER / f"{name}.py", options))
    check_capture(captured, [captured.graph.example_sizes])
    graph = assert_matches_eager(captured, atol=1e-4, rtol=1e-4)
    found = [
        (n.op.causal, len(n.inputs) == 4, graph[n.inputs[1]].shape[1]) for n in nodes_of(graph, ops.Attention)
    ]
    assert found == ([attention] if attention else [])
