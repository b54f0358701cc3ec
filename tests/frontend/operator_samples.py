"""Runs PyTorch's own operator samples through capture and the interpreter, and prints a JSON line an entry.

This is a program, since importing PyTorch's test helpers changes settings for the whole process:

    python -m tests.frontend.operator_samples [ENTRY ...]
"""

import json
import sys
import traceback
import warnings

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_unflatten

from stitch.errors import ProgramError
from stitch.frontend.check import fresh_draws
from stitch.passes.manager import simplify
from stitch.reference import interpreter
from tests.frontend.helpers import captured

SAMPLES_AN_ENTRY = 6
# From the least to the most serious. An entry gets the outcome of its worst sample.
OUTCOMES = ("right", "refused", "wrong", "crashed")
# Their elements are whatever the memory held.
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


class Case:
    """One sample, as a function of its tensors."""

    def __init__(self, entry, sample):
        self.entry, self.summary = entry, sample.summary()
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [x for x in self.leaves if torch.is_tensor(x)]

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self.leaves]
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        result = self.entry.op(first, *args, **kwargs)
        return torch.zeros_like(result) if self.entry.name in UNINITIALISED else result


def compare(cases):
    """Several cases share a capture, which is most of the cost."""

    def model(groups):
        return [case(tensors) for case, tensors in zip(cases, groups, strict=True)]

    groups = [case.tensors for case in cases]
    capture = captured(model, groups)
    graph = capture.graph
    sources = capture.weight_sources() | fresh_draws(graph, {}, torch.Generator().manual_seed(0))
    sources |= {node.name: x.clone() for node, x in zip(graph.inputs, capture.inputs, strict=True)}
    results = [(each, interpreter.run(each, sources, {})) for each in (graph, simplify(graph))]
    if graph.draws or graph.mutations:
        eager = capture.run_eager(sources)
        expected = [eager[name] for name in graph.results]
    else:
        expected = capture.signature.flatten_result(model(groups))
    try:
        for each, values in results:
            ours = [values[name] for name in each.results]
            torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    except AssertionError as error:
        return "wrong", str(error)
    return "right", ""


def judge(cases):
    try:
        return compare(cases)
    except ProgramError as error:
        return "refused", error.cause
    except Exception:
        return "crashed", traceback.format_exc(-4)


def judge_entry(entry):
    samples = list(entry.sample_inputs("cpu", torch.float32))
    count = min(len(samples), SAMPLES_AN_ENTRY)
    cases = [Case(entry, samples[(2 * n + 1) * len(samples) // (2 * count)]) for n in range(count)]
    outcome, detail = judge(cases)
    if outcome == "right":
        return outcome, detail
    # One refusal hides the other cases, and a failure should name its sample.
    found = []
    for case in cases:
        alone, why = judge([case])
        found.append((alone, f"{case.summary}: {why}"))
        if [outcome for outcome, _ in found] == ["refused"] * 2:
            break
    return max([*found, (outcome, detail)], key=lambda pair: OUTCOMES.index(pair[0]))


def main(names):
    warnings.simplefilter("ignore")
    # Random entries seed the generator as they run, which capture refuses. Their draws are replayed instead.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    entries = {e.full_name: e for e in database.op_db if torch.float32 in e.supported_dtypes("cpu")}
    for name in names or entries:
        torch.manual_seed(0)
        outcome, detail = judge_entry(entries[name])
        print(json.dumps({"entry": name, "outcome": outcome, "detail": detail}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
