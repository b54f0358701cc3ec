import math
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch

from stitch.errors import ProgramError, UsageError
from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.signature import Signature, bind_sizes
from stitch.ir.symbolic.expr import var
from stitch.ir.types import DType, Symbol

Pair = namedtuple("Pair", "left right")
A, B, C = torch.zeros(1), torch.ones(1), torch.full((1,), 2.0)


@dataclass
class Record:
    value: torch.Tensor
    note: str


def stored(signature):
    return Signature.model_validate_json(signature.model_dump_json())


@pytest.mark.parametrize(
    "result",
    [
        A,
        (A, None, [B, 3, -math.inf, True, torch.float16]),
        {"a": A, 7: Pair(B, "text")},
        OrderedDict(z=A, a=B),
        Record(A, "note"),
        torch.ones(1, 1).max(0),
    ],
    ids=lambda result: type(result).__name__,
)
def test_a_result_is_rebuilt_from_json_with_its_own_types(result):
    signature = stored(Signature.of((), {}, result))
    rebuilt = signature.result(signature.flatten_result(result))
    assert type(rebuilt) is type(result)
    assert repr(rebuilt) == repr(result)


def test_a_class_that_the_process_lacks_is_not_imported_and_gives_way_to_a_namedtuple(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    text = Signature.of((), {}, Record(A, "note")).model_dump_json().replace(f"{__name__}:", "planted:")
    result = Signature.model_validate_json(text).result([B])
    assert (result.value, result.note) == (B, "note")
    assert not isinstance(result, Record)


def test_arguments_may_be_passed_by_position_or_by_name_in_any_order():
    signature = stored(Signature.of((A,), {"z": C, "y": B}, None, ["x", "y", "z"]))
    calls = [((A,), {"y": B, "z": C}), ((A, B, C), {}), ((), {"y": B, "x": A, "z": C})]
    assert all(signature.flatten(*call) == [A, C, B] for call in calls)
    assert signature.unflatten([A, C, B]) == ((A,), {"z": C, "y": B})
    assert signature.input_names() == ["x", "z", "y"]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (([A, B], 1), {}, r"args\[0\] must be a list of length 1"),
        (([3], 1), {}, r"args\[0\]\[0\] must be a tensor, not 3"),
        (([A], 2), {}, r"args\[1\] was 1 when the model was compiled, and is now 2"),
        (([A], True), {}, "is now True"),
        (([A],), {}, "of length 2"),
        (([A], 1), {"extra": A}, "kwargs must have the keys"),
    ],
)
def test_another_structure_or_constant_is_refused(args, kwargs, message):
    with pytest.raises(UsageError, match=message):
        Signature.of(([A], 1), {}, None).flatten(args, kwargs)


def test_an_opaque_object_is_refused_by_name():
    with pytest.raises(ProgramError, match=r"a set \(kwargs\['tags'\]\)"):
        Signature.of((), {"tags": set()}, None)


@pytest.fixture
def graph():
    builder = Builder([Symbol("n", 1, 8, 4), Symbol("m", 1, 8, 2)])
    x = builder.add(ops.Input(0), [], (2 * var("n") + 1, 3), DType.FLOAT32, "x")
    builder.add(ops.Input(1), [], (var("n"), 3 * var("m")), DType.FLOAT32, "y")
    return builder.finish([x])


def test_sizes_are_bound_from_plain_and_derived_dimensions(graph):
    assert bind_sizes(graph, [torch.empty(5, 3), torch.empty(2, 9)]) == {"n": 2, "m": 3}


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (torch.empty(7, 3), torch.empty(2, 9), "Input x must be .* with n = 2"),
        (torch.empty(5, 3), torch.empty(2, 10), "Input y"),
        (torch.empty(5, 3, 1), torch.empty(2, 9), "Input x"),
        (torch.empty(5, 3).half(), torch.empty(2, 9), r"is float16\[5, 3\]"),
        (torch.empty(19, 3), torch.empty(9, 9), "n is 9, outside its range of 1 to 8"),
    ],
)
def test_wrong_inputs_are_refused(graph, x, y, message):
    with pytest.raises(UsageError, match=message):
        bind_sizes(graph, [x, y])
