"""Tries each role's model with one short request, for `stitch doctor`."""

import tempfile
from pathlib import Path

from stitch.agents.llm.chat import Chat, taking_keys
from stitch.agents.llm.config import LlmConfig, RoleName
from stitch.agents.llm.prompting import render
from stitch.agents.state import BuildState
from stitch.errors import HarnessError
from stitch.llm.replies import BadReply
from stitch.progress import Progress


def try_model(config: LlmConfig, role: RoleName) -> str:
    endpoint = config.roles[role].model_copy(update={"retries": 0})
    alone = LlmConfig(roles={role: endpoint})
    with tempfile.TemporaryDirectory() as scratch, taking_keys(alone) as keys:
        chat = Chat(alone, keys, Path(scratch, "exchanges.jsonl"), Progress())
        try:
            chat.ask(role, render("greeting", "greeting", ""), BuildState())
        except BadReply as error:
            raise HarnessError(
                f"{endpoint.model} was asked, and {error}.", "Check the server's log, max_tokens and timeout."
            ) from None
    return f"{endpoint.model} answered in {chat.exchanges[0].seconds:.1f} s"
