import torch
from torch import nn

from stitch.artifact.headers import installed_headers, write_headers
from stitch.planning.planner import make_plan
from stitch.planning.sources import source_files, write_files
from stitch.target.spec import Target
from stitch.verify.integrity.sanitizers import plain_library_calls
from tests.support import capture_module


def test_only_an_unedited_library_call_is_spared(tmp_path):
    model = nn.Sequential(nn.Linear(2048, 2048), nn.Softmax(1))
    graph = capture_module(model, [torch.randn(1, 2048)]).graph
    plan = make_plan(graph, Target())
    matmul, _ = plan.steps
    src = write_files(source_files(plan), tmp_path)
    write_headers(installed_headers(), src)
    assert plain_library_calls(plan, src) == [matmul.source]
    for path in (src / "steps" / f"{matmul.source}.cu", src / "include/stitch/gemm/cublaslt.cuh"):
        text = path.read_bytes()
        path.write_bytes(text + b"__global__ void racy() {}\n")
        assert plain_library_calls(plan, src) == []
        path.write_bytes(text)
