"""The language models of one build: which role has one, and whether it may be asked now."""

from dataclasses import dataclass

from stitch.agents.llm.chat import Chat
from stitch.agents.llm.config import RoleName
from stitch.agents.llm.prompting import (
    render,
)
from stitch.agents.state import BuildState
from stitch.llm.replies import BadReply
from stitch.progress import Progress


@dataclass(frozen=True)
class Panel:
    """What the three roles' nodes share. Where a model cannot be asked, the built-in role's work stands."""

    chat: Chat
    progress: Progress

    def has(self, role: RoleName) -> bool:
        return role in self.chat.config.roles

    def model(self, role: RoleName) -> str:
        return self.chat.config.roles[role].model

    @property
    def is_compact(self) -> bool:
        """Whether the Coder writes only device functions."""
        return self.chat.config.roles["coder"].compact

    @property
    def names_strategies(self) -> bool:
        return self.chat.config.roles["coder"].strategies

    def may_ask(self, role: RoleName, state: BuildState) -> bool:
        """Whether `role` has a model with budget left. If it is out of budget, the report says so."""
        if not self.has(role):
            return False
        if why := self.chat.why_not(role, state):
            self.note(state, f"The built-in {role.capitalize()} took over, as {why}.")
        return not why

    def note(self, state: BuildState, text: str) -> None:
        if text not in state.notes:
            state.notes.append(text)
            self.progress.say(text)

    def greet(self, state: BuildState) -> None:
        """Tries each model once, so that a wrong key or name shows before the built-in search."""
        roles = self.chat.config.roles
        seen = {(e.model, e.base_url, e.api_key_env) for name, e in roles.items() if name == "planner"}
        for role, endpoint in roles.items():
            identity = (endpoint.model, endpoint.base_url, endpoint.api_key_env)
            if identity not in seen and self.may_ask(role, state):
                seen.add(identity)
                try:
                    self.chat.ask(role, render("greeting", "greeting", ""), state)
                except BadReply as error:
                    self.note(state, f"The {role}, {endpoint.model}, was tried at the start, and {error}.")
