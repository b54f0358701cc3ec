"""Puts models behind the built-in roles for the length of one search."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from stitch.agents.llm.chat import Chat, taking_keys
from stitch.agents.llm.coder import ModelCoder
from stitch.agents.llm.config import LlmConfig
from stitch.agents.llm.panel import Panel
from stitch.agents.llm.planner import ModelPlanner
from stitch.agents.llm.retrieval import RetrievalIndex
from stitch.agents.llm.verifier import ModelVerifier, SourceVerifier
from stitch.agents.planner import Planner
from stitch.agents.state import BuildState
from stitch.agents.verifier import Verifier
from stitch.report.model import BUILT_IN
from stitch.report.wording import count
from stitch.schedule.plan import Plan
from stitch.verify.client.prespawn import Workers
from stitch.verify.gate import Gate, GateSettings
from stitch.verify.integrity.rebuild import Rebuild
from stitch.verify.results import Verification, verdict_of

# A candidate's time in the worker. One that hangs holds the build for this long.
CANDIDATE_SECONDS = {"cuda": 60.0, "cpu": 300.0}


@dataclass(frozen=True)
class ModelRoles:
    """The nodes that language models add to the graph, by role."""

    panel: Panel
    planner: ModelPlanner
    coder: ModelCoder
    verifier: ModelVerifier

    @classmethod
    def of(cls, chat: Chat, planner: Planner, timed: bool, verify_sources: SourceVerifier) -> Self:
        panel, compiler = Panel(chat, planner.progress), planner.compiler
        return cls(
            panel,
            ModelPlanner(panel, compiler, planner, timed),
            ModelCoder(panel, compiler, RetrievalIndex(chat.config.documents, chat.config.earlier_winners)),
            ModelVerifier(panel, compiler, verify_sources, timed),
        )


@contextmanager
def model_roles(
    config: LlmConfig, transcript: Path, planner: Planner, verifier: Verifier
) -> Iterator[ModelRoles]:
    """Connects to the models. Meanwhile their keys are out of the environment."""
    judge, progress = verifier.judge, verifier.progress

    def verify_sources(src: Path, plan: Plan) -> Verification:
        # A worker of its own, so that nothing a candidate does can touch the one that times the build.
        with Workers(judge.device.type) as workers:
            # Other steps may still be in PyTorch. The plan never says so of a model's file.
            settings = GateSettings(
                judge.seed,
                CANDIDATE_SECONDS[judge.device.type],
                timed=verifier.timed,
                peers=judge.has_peers,
                allow_fallback=True,
            )
            gate = Gate(judge.reference, judge.device, workers, settings, progress, judge.lock)
            with Rebuild(src, plan, plan.target.arch, judge.device, True, workers.launch) as rebuild:
                verification, timing = gate.verify_build(rebuild)
        # Timing has guards of its own, which must not be the first to object at the end of the build.
        checks = verification.checks + (timing.checks if timing else [])
        return verification.model_copy(update={"checks": checks, "verdict": verdict_of(checks)})

    with taking_keys(config) as keys:
        yield ModelRoles.of(Chat(config, keys, transcript, progress), planner, verifier.timed, verify_sources)


def usage_summary(chat: Chat, state: BuildState) -> str:
    """What the models cost and gave. It counts all that was paid for, also before a kill."""
    exchanges = chat.exchanges
    models = " and ".join(dict.fromkeys(endpoint.model for endpoint in chat.config.roles.values()))
    tokens, dollars = (
        sum(x.input_tokens + x.output_tokens for x in exchanges),
        sum(x.dollars for x in exchanges),
    )
    written = [round_ for round_ in state.rounds if round_.kind == "rewrite"]
    rejected = sum(any(row.failure for row in round_.measurements) for round_ in written)
    kept = sum(code.author != BUILT_IN for code in state.current.code.values())
    cost = f" and ${dollars:.4f}" if dollars else ""
    return (
        f"{models} had {count(len(exchanges), 'request')}, for {tokens:,} tokens{cost}. "
        f"Of {count(len(written), 'file')} asked for, {rejected} rejected and {kept} in the build."
    )
