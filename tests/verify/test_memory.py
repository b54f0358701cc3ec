"""The memory that checking a model takes beside its weights, with the thresholds lowered."""

from contextlib import closing
from dataclasses import replace
from itertools import combinations
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from stitch.frontend.check import check_capture
from stitch.planning.planner import make_plan
from stitch.reference import chunked, interpreter
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.session import Session
from stitch.verify.guards import Stopped
from stitch.verify.inputs import large, weights
from stitch.verify.inputs.schedule import Case
from stitch.verify.reference import Reference
from stitch.verify.run import VerificationRun
from stitch.verify.trials import TrialCall
from stitch.verify.verifier import Judge
from stitch.verify.worker.service import Service
from tests.support import DEVICES, capture_module, target_for
from tests.verify.test_verifier import candidate_for

WIDTH, VOCABULARY, LAYERS = 256, 1024, 8


class LiveBytes(TorchDispatchMode):
    """Follows the memory of every sizeable tensor that an operator allocates."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def now(self):
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        return sum(self._sizes.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta and result.nbytes > 4096:
            storage = result.untyped_storage()
            if not any(isinstance(x, torch.Tensor) and x.untyped_storage() is storage for x in args):
                self._sizes[StorageWeakRef(storage)] = storage.nbytes()
                self.peak = max(self.peak, self.now())
        return result


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        return x + self.down(self.gate(x).sigmoid() * self.up(x))


@pytest.fixture(scope="module", params=DEVICES)
def captured(request):
    layers = [Gated() for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY, bias=False))
    tokens = torch.tensor([[3, 900]], device=request.param)
    return capture_module(model.to(request.param, torch.bfloat16), [tokens], device=request.param)


@pytest.fixture(autouse=True)
def real_proportions(monkeypatch):
    """As in a real model, no set is kept, every matrix is large, and the two of the vocabulary are huge."""
    monkeypatch.setattr(weights, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(weights, "LARGE", WIDTH * WIDTH)
    monkeypatch.setattr(large, "_WINDOW_STEP", 16 * 17)
    monkeypatch.setattr(chunked, "HUGE", 3 * WIDTH * WIDTH)
    monkeypatch.setattr(chunked, "CHUNK", WIDTH * WIDTH)
    monkeypatch.setattr(interpreter, "PIECE", dict.fromkeys(interpreter.PIECE, WIDTH * 64))
    monkeypatch.setattr("stitch.reference.inputs.LARGEST_PERTURBED_WEIGHT", WIDTH)


def nbytes(captured):
    return sum(x.nbytes for x in captured.weights.values())


def test_the_capture_check_holds_no_weight_in_a_wider_type(captured):
    with LiveBytes() as memory:
        check_capture(captured)
        chunked.run(captured.graph, captured.weight_sources() | {"input": captured.inputs[0]}, {}, exact=True)
    assert 0 < memory.peak < 0.1 * nbytes(captured)


def test_the_judge_holds_no_second_copy_of_the_weights(captured, monkeypatch):
    device = captured.inputs[0].device.type
    candidate = candidate_for(captured, device)[0]
    assert len(candidate.plan.packing) >= LAYERS
    memory, held, ask = LiveBytes(), [], Session.ask
    monkeypatch.setattr(
        Session, "ask", lambda *args, **kwargs: held.append(memory.now()) or ask(*args, **kwargs)
    )
    with Judge(captured, device, seed=7) as judge, memory:
        verification = judge.verify(candidate)
    assert verification.passed, verification.problems
    assert {trial.weights for trial in verification.trials} == {"given", "he-scaled", "own-scale"}
    assert {trial.step for trial in verification.trials} == {None, *candidate.plan.by_name}
    assert 0 < max(held) < 0.7 * nbytes(captured)


def test_the_plans_graph_is_compared_in_float64_without_holding_its_packed_weights(captured):
    plan = make_plan(captured.graph, target_for("cpu"))
    sources = captured.weight_sources() | {"input": captured.inputs[0]}
    packing = {name for step in plan.packing for name in step.nodes} | {x.name for x in plan.graph.weights}
    packing_first = replace(
        plan.graph, nodes=tuple(sorted(plan.graph.nodes, key=lambda x: x.name not in packing))
    )
    run = Mock(
        _plan=Mock(graph=packing_first),
        _reference=captured,
        _for_steps=TrialCall(Case("given", "given", {}), sources),
    )
    with LiveBytes() as memory:
        assert VerificationRun._plan_matches_capture(run)
    packed_in_float64 = 8 * LAYERS * 2 * WIDTH * WIDTH
    assert 0 < memory.peak < 0.5 * packed_in_float64


def test_the_worker_frees_a_set_and_its_packed_weights(captured):
    device = captured.inputs[0].device.type
    handle = candidate_for(captured, device)[0].handle
    with torch.no_grad():
        service = Service(Mock(), "cpu")
        service.start(device)
        service.open(handle.name, handle.kind, handle.arguments)
        service.use_weights(handle.name, "given", {key: x.clone() for key, x in captured.weights.items()})
        store = service._runners[handle.name]._extension.store
        held = [*service._weight_sets["given"].values(), *store.resident.values()]
        storages = [StorageWeakRef(x.untyped_storage()) for x in held]
        del store, held
        service.drop_weights(handle.name, keep=["given"])
        assert not any(x.expired() for x in storages)
        service.drop_weights(handle.name, keep=[])
        assert all(x.expired() for x in storages)


def test_a_wrong_step_is_found_while_the_weights_stream(captured):
    device = captured.inputs[0].device.type
    candidate, step = candidate_for(captured, device, "op::sigmoid(", "op::tanh(")
    with Judge(captured, device, seed=7) as judge:
        verification = judge.verify(candidate, thorough=False)
    assert (verification.verdict, verification.first_wrong_step) == ("fail", step)


def test_libraries_share_packed_weights_to_be_timed_and_pack_their_own_to_be_verified(captured, monkeypatch):
    device, supplied, exchange = captured.inputs[0].device, [], Session._exchange
    monkeypatch.setattr(Session, "_exchange", lambda *args: supplied.append(args[2]) or exchange(*args))
    first = candidate_for(captured, device.type)[0].handle
    second, given = (
        replace(first, name="second"),
        weights.WeightSets(Reference.of(captured), device, 0).get("given", {}),
    )

    def requests(handle, shares):
        supplied.clear()
        session.use_weights(handle, given, shares)
        return supplied.count("supply")

    with Workers(device.type) as workers, closing(Session(workers, device)) as session:
        assert requests(first, True) == len(captured.weights)
        session.keep_only([])
        assert requests(second, True) == 0
        assert requests(second, False) == len(captured.weights)
        assert requests(second, False) == 0


def test_a_worker_that_asks_for_weights_without_end_fails(monkeypatch):
    session = Session(Mock(), torch.device("cpu"))
    session._streamed = {"weight": torch.ones(1)}
    monkeypatch.setattr(Session, "_exchange", lambda *_: {"needs": "weight"})
    with pytest.raises(Stopped, match="without end"):
        session.ask(Mock(), "use_weights")


def test_weights_that_share_memory_are_uncorrelated_and_come_again_from_the_seed(captured):
    sets = weights.WeightSets(Reference.of(captured), captured.inputs[0].device, seed=0)
    first, again = (sets.get("he-scaled", {}).values for _ in range(2))
    assert all(torch.equal(first[name], again[name]) for name in first)
    matrices = [x.flatten().float() for x in first.values() if x.shape == (WIDTH, WIDTH)]
    assert len(matrices) == 3 * LAYERS
    assert all(float(x.var()) == pytest.approx(2 / WIDTH, rel=0.05) for x in matrices)
    assert max(abs(float(torch.cosine_similarity(x, y, 0))) for x, y in combinations(matrices, 2)) < 0.03
