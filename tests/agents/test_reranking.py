"""Re-ranking spends a further pass only after a gain that is worth one, and only on swaps with a chance."""

import pytest

from stitch.tuning import reranking
from tests.agents.fakes import FakeJudge
from tests.agents.test_graph import other


@pytest.mark.parametrize(("saved_us", "tries_hopeless"), [(0.3, [True]), (20.0, [True, False])])
def test_the_passes_follow_the_gain(search, plan, monkeypatch, saved_us, tries_hopeless):
    early, hopeless = other(plan, plan.steps[-1], 1), other(plan, plan.steps[-1], 0)
    compared, rounds, rerank = [], [], reranking.rerank

    class Watching(FakeJudge):
        def compare(self, candidates):
            compared.append(any((s.source, s.strategy) == hopeless for c in candidates for s in c.plan.steps))
            return super().compare(candidates)

    monkeypatch.setattr(reranking, "rerank", lambda *args: (rerank(*args), rounds.append(compared[:]))[0])
    search(Watching(overlap={early: saved_us * len(plan.steps), hopeless: -100.0}))
    assert rounds[0] == tries_hopeless
