from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from stitch.errors import UsageError
from stitch.frontend.program.constructor import check_arguments, record_arguments


@dataclass
class Config:
    heads: int = 2


def constructor(shape, config, table, activation=nn.ReLU, scale=2.0):
    pass


BUILT = {"shape": [4, 8], "config": Config(), "table": torch.ones(3)}
RECORDED = record_arguments(list(BUILT.values()))
WEIGHT = torch.arange(3.0)


@pytest.mark.parametrize(
    "change", [{"shape": (4, 8)}, {"scale": 2}, {"config": SimpleNamespace(heads=2)}, {"table": WEIGHT}]
)
def test_the_same_arguments_pass_in_any_form(change):
    assert check_arguments(constructor, RECORDED, (), BUILT | change, [WEIGHT]) is None


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [4, 9]},
        {"scale": 7.0},
        {"config": Config(heads=4)},
        {"table": torch.zeros(3)},
        {"activation": nn.Tanh},
    ],
)
def test_another_argument_is_refused_by_name(change):
    with pytest.raises(UsageError, match=f"This build is for {next(iter(change))}="):
        check_arguments(constructor, RECORDED, (), BUILT | change, [WEIGHT])
