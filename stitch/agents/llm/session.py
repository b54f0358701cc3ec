"""Puts models behind the built-in roles for the length of one search."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from stitch.agents.llm.chat import Chat, taking_keys
from stitch.agents.llm.coder import ModelCoder
from stitch.agents.llm.config import LlmConfig
from stitch.agents.llm.panel import Panel
from stitch.agents.llm.planner import ModelPlanner
from stitch.agents.llm.retrieval import RetrievalIndex
from stitch.agents.llm.verifier import ModelVerifier
from stitch.agents.planner import Planner
from stitch.agents.state import BuildState
from stitch.agents.verifier import Verifier
from stitch.agents.written.contest import Contest
from stitch.report.wording import count


@dataclass(frozen=True)
class ModelRoles:
    """The nodes that language models add to the graph, by role."""

    panel: Panel
    planner: ModelPlanner
    coder: ModelCoder
    verifier: ModelVerifier

    @classmethod
    def of(cls, chat: Chat, planner: Planner, contest: Contest) -> Self:
        panel = Panel(chat, planner.progress)
        index = RetrievalIndex(chat.config.documents, chat.config.earlier_winners)
        return cls(
            panel,
            ModelPlanner(panel, contest.designer, planner, contest.timed),
            ModelCoder(panel, contest.designer, index),
            ModelVerifier(panel, contest),
        )

    def writing_to(self, kernels: Path | None) -> Self:
        return replace(self, verifier=replace(self.verifier, kernels=kernels))


@contextmanager
def model_roles(
    config: LlmConfig, transcript: Path, planner: Planner, verifier: Verifier
) -> Iterator[ModelRoles]:
    """Connects to the models. Meanwhile their keys are out of the environment."""
    with taking_keys(config) as keys:
        yield ModelRoles.of(Chat(config, keys, transcript, verifier.progress), planner, Contest.of(verifier))


def usage_summary(chat: Chat, state: BuildState) -> str:
    """What the models cost and gave. It counts all that was paid for, also before a kill."""
    exchanges = chat.exchanges
    models = " and ".join(dict.fromkeys(endpoint.model for endpoint in chat.config.roles.values()))
    tokens, dollars = (
        sum(x.input_tokens + x.output_tokens for x in exchanges),
        sum(x.dollars for x in exchanges),
    )
    own = {endpoint.model for endpoint in chat.config.roles.values()}
    written = [x for round_ in state.rounds for x in round_.measurements if x.author in own]
    rejected = sum(bool(row.failure) for row in written)
    kept = sum(code.author in own and "STITCH_STEP" in code.text for code in state.current.code.values())
    cost = f" and ${dollars:.4f}" if dollars else ""
    return (
        f"{models} had {count(len(exchanges), 'request')}, for {tokens:,} tokens{cost}. "
        f"Of {count(len(written), 'file')} asked for, {rejected} rejected and {kept} in the build."
    )
