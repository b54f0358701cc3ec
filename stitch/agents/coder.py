"""The built-in Coder: writes each source file that is asked for, by the strategy that is asked for."""

from dataclasses import dataclass

from stitch.agents.state import BuildState
from stitch.progress import Progress
from stitch.report.wording import count
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Attempt


@dataclass
class Coder:
    """The Coder's node, which the code generator stands behind."""

    compiler: CompileSession
    progress: Progress

    def generate(self, state: BuildState) -> None:
        """Writes a file for each task: as proposals in a tuning round, and otherwise into the draft."""
        with self.progress.stage("code", count(len(state.tasks), "file")):
            written = self.compiler.generate(state.draft, state.tasks)
        attempts = [
            Attempt(source=task.source, code=code) for task, code in zip(state.tasks, written, strict=True)
        ]
        if state.round.kind == "optimise":
            state.proposals = attempts
        else:
            state.draft = state.draft.with_attempts(attempts)
        if state.round.kind == "repair":
            state.kernels_tried = False
