"""The built-in Coder: writes each source file that is asked for, by the strategy that is asked for."""

from dataclasses import dataclass

from stitch.agents.compile_session import CompileSession
from stitch.agents.state import Attempt, BuildState
from stitch.progress import Progress
from stitch.report.wording import count


@dataclass
class Coder:
    compiler: CompileSession
    progress: Progress

    def __call__(self, state: BuildState) -> None:
        with self.progress.stage("code", count(len(state.tasks), "file")):
            written = self.compiler.generate(state.draft, state.tasks)
        attempts = [
            Attempt(source=task.source, code=code) for task, code in zip(state.tasks, written, strict=True)
        ]
        if state.round.kind == "optimise":
            state.proposals = attempts
        else:
            state.draft = state.draft.with_code({attempt.source: attempt.code for attempt in attempts})
