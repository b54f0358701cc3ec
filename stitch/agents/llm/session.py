"""Puts models behind the built-in roles for the length of one search."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stitch.agents.coder import Coder
from stitch.agents.llm.chat import Chat, taking_keys
from stitch.agents.llm.config import LlmConfig
from stitch.agents.llm.retrieval import RetrievalIndex
from stitch.agents.llm.roles import ModelRoles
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


@contextmanager
def model_roles(
    config: LlmConfig, transcript: Path, planner: Planner, coder: Coder, verifier: Verifier
) -> Iterator[ModelRoles]:
    bench, progress = verifier.bench, verifier.progress

    def judge(src: Path, plan: Plan) -> Verification:
        # A worker of its own, so that nothing a candidate does can touch the one that times the build.
        with Workers(bench.device.type) as workers:
            # Other steps may still be in PyTorch. The plan never says so of a model's file.
            settings = GateSettings(
                bench.seed, CANDIDATE_SECONDS[bench.device.type], timed=verifier.timed, allow_fallback=True
            )
            gate = Gate(bench.reference, bench.device, workers, settings, progress, bench.lock)
            with Rebuild(src, plan, plan.target.arch, bench.device, True, workers.launch) as rebuild:
                verification, timing = gate.verify_build(rebuild)
        # Timing has guards of its own, which must not be the first to object at the end of the build.
        checks = verification.checks + (timing.checks if timing else [])
        return verification.model_copy(update={"checks": checks, "verdict": verdict_of(checks)})

    with taking_keys(config) as keys:
        chat = Chat(config, keys, transcript, progress)
        yield ModelRoles(
            chat, RetrievalIndex(config.documents, config.earlier_winners), judge, planner, coder, verifier
        )


def account(chat: Chat, state: BuildState) -> str:
    """Counts all that was paid for, also before a kill."""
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
