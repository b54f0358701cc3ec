"""Tensors that a build cannot take get an error with their name and a fix."""

import pytest
import torch
from torch import nn

from stitch.errors import ProgramError
from tests.frontend.helpers import Function, captured


class Packed(torch.Tensor):
    """A wrapper with no memory of its own, as quantisation libraries make."""

    def __new__(cls, shape):
        return cls._make_wrapper_subclass(cls, shape)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(torch.sub if func is torch.add else func, types, args, kwargs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Packed((3,)), "is a Packed, a tensor subclass"),
        (lambda: torch.ones(3).as_subclass(Intercepting), "is a Intercepting, a tensor subclass"),
        (lambda: torch.ones(3).to(torch.float8_e4m3fnuz), "is a torch.float8_e4m3fnuz"),
        (lambda: torch.ones(3).to_sparse(), "is torch.sparse_coo"),
        (lambda: torch.ones(3, device="meta"), "is on the meta device"),
        (nn.UninitializedParameter, "is not initialised"),
    ],
)
def test_as_a_weight_or_an_input(make, message):
    with pytest.raises(ProgramError, match=f"The tensor w {message}.*\n."):
        captured(Function(lambda self, x: x + self.w.float(), w=make()), torch.ones(3))
    with pytest.raises(ProgramError, match=f"The input arg0 {message}.*\n."):
        captured(lambda x: x.float(), make())


def test_a_cast_to_an_unknown_type_is_named_with_its_line():
    with pytest.raises(ProgramError, match=r"float8_e5m2fnuz\n.*helpers.py:"):
        captured(lambda x: x.to(torch.float8_e5m2fnuz).float(), torch.ones(3))


def test_a_subclass_that_only_marks_a_parameter_is_plain():
    class Marked(nn.Parameter):
        pass

    assert captured(
        Function(lambda self, x: x + self.w, w=Marked(torch.ones(3))), torch.ones(3)
    ).graph.weights
