"""A model in training mode has many small results, and some of them are nothing but rounding."""

import pytest
import torch
from torch import nn

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.reference import interpreter
from stitch.verify import structure
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.numerics.oracle import Oracle
from stitch.verify.numerics.small_results import on_host
from tests.support import DEVICES, capture_module


@pytest.fixture(scope="module", params=DEVICES)
def judged(request):
    """In a batch of two the first norm's rows are opposite, so the second norm's mean is truly zero."""
    device = torch.device(request.param)
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(2048), nn.Linear(2048, 256, bias=False), nn.BatchNorm1d(256))
    x = (0.5 + 0.003 * torch.randn(2, 2048)).to(device)
    with using_precision(Precision(True, True)):
        captured = capture_module(model.to(device), [x], device=request.param)
    graph = captured.graph
    results = {"output": graph.outputs[0], **graph.mutations}
    oracle = Oracle(graph, structure.computed_nodes(graph), results, Randomness(device, 0))
    return oracle, oracle.expect({**captured.weight_sources(), graph.inputs[0].name: x}, {})


def honest_tf32(oracle, expected):
    """Not the judge's own reference, since its input is a last bit away."""
    name = oracle.graph.inputs[0].name
    x = expected.values[name]
    values = interpreter.run(oracle.graph, {**expected.values, name: x.nextafter(x + 1)}, {}, tf32=True)
    return {label: values[node] for label, node in oracle.results.items()}


def judge(oracle, expected, got):
    return oracle.judge([on_host((expected, got), oracle.results)])


def test_honest_tf32_passes_where_terms_cancel(judged):
    assert judge(*judged, honest_tf32(*judged)).finding.margin < 0.7


@pytest.mark.parametrize("ending", ["running_var", "num_batches_tracked"])
def test_one_wrong_statistic_is_named(judged, ending):
    got = honest_tf32(*judged)
    label = next(label for label in got if label.endswith(ending))
    got[label] = got[label] * 1.0001 if got[label].is_floating_point() else got[label] + 1
    judgement = judge(*judged, got)
    assert judgement.finding.fails and judgement.label == label


def test_small_results_keep_their_values_on_the_host(judged):
    oracle, expected = judged
    got = honest_tf32(oracle, expected)
    copied, copies = on_host((expected, got), oracle.results)
    for label, name in oracle.results.items():
        samples = zip(copied.samples[name], expected.samples[name], strict=True)
        results = [(copied.exact[name], expected.exact[name]), *((x.values, y.values) for x, y in samples)]
        for copy, original in ((copies[label], got[label]), *((x.whole(), y.whole()) for x, y in results)):
            assert copy is not original and copy.dtype == original.dtype and torch.equal(copy, original.cpu())
