"""Models whose results or writes depend on the strides of an input."""

import operator

import pytest
import torch
from torch import nn

from stitch.errors import ProgramError, UsageError
from stitch.frontend.check import check_capture
from tests.frontend.helpers import Function, captured
from tests.support import build_module


def write_a_copy_or_view(x):
    y = x * 2
    y.reshape(-1)[0] = 7
    return y


def write_under_a_view(x):
    y = x + 1
    flat = y.flatten()
    y.zero_()
    return flat


DEPENDENT = {
    "as_strided": lambda x: x.as_strided((2, 2), (1, 2)),
    "as_strided of a result": lambda x: torch.as_strided(x.exp(), (3,), (2,)),
    "contiguous": lambda x: x.contiguous().add_(1),
    "a copy in the trace": lambda x: x.T.contiguous().add_(1),
    "to": lambda x: x.to(memory_format=torch.contiguous_format).relu_(),
    "out": lambda x: torch.neg(x, out=x.reshape(3, 4)),
    "operator": lambda x: operator.imul(x.ravel(), 2),
    "inplace": lambda x: nn.functional.leaky_relu(x.flatten(), 0.1, True),
    "inference mode": torch.inference_mode()(write_a_copy_or_view),
    "reshape": write_a_copy_or_view,
    "flatten": write_under_a_view,
    "branch": lambda x: x + 1 if x.is_contiguous() else x - 1,
    "stride": lambda x: x * x.stride(0),
}
INDEPENDENT = {
    "reads": lambda x: x.contiguous().view(-1) + x.reshape(-1),
    "writes to the input": lambda x: x[0].add_(1),
    "writes to a temporary": lambda x: (x * 2).flatten().add_(1).contiguous().relu_(),
    "made dense": lambda x: x.contiguous().as_strided((2, 2), (1, 2)),
    "dense result": lambda x: nn.functional.linear(x, x).as_strided((2,), (2,)),
}


@pytest.mark.parametrize(("cases", "dependent"), [(DEPENDENT, True), (INDEPENDENT, False)])
def test_the_inputs_whose_strides_matter_are_found(cases, dependent):
    def uses(inputs):
        return [function(inputs[name]) for name, function in cases.items()]

    capture = captured(uses, {name: torch.randn(3, 4) for name in cases})
    check_capture(capture)
    found = [list(cases)[dense.position] for dense in capture.signature.dense_inputs]
    assert found == (list(cases) if dependent else [])


def test_an_example_with_other_strides_is_refused_with_the_line():
    with pytest.raises(ProgramError, match=r"arg0 is not contiguous.*\n.*reshape\(-1\)\[0\] = 7"):
        captured(write_a_copy_or_view, torch.ones(3, 4).T)


def test_an_explicit_offset_needs_an_input_at_the_start_of_its_storage():
    model = Function(lambda _, x, y: x.as_strided((2,), (2,), 1) + y.as_strided((2,), (2,)))
    absolute, relative = captured(model, torch.ones(6), torch.ones(6)).signature.dense_inputs
    relative.require(torch.ones(7)[1:])
    with pytest.raises(UsageError, match="arg0 starts inside its storage"):
        absolute.require(torch.ones(7)[1:])


def test_a_call_checks_only_the_input_whose_strides_matter():
    x, y = torch.randn(2, 4, 4)
    model = Function(lambda _, x, y: x.contiguous().add_(1) * y)
    fast, before = build_module(model, (x.clone(), y.clone())), x.clone()
    with pytest.raises(UsageError, match="arg0 is not contiguous"):
        fast(x.T, y)
    assert x.equal(before)
    torch.testing.assert_close(fast(x, y.T), model(before, y.T))
    assert x.equal(before)
