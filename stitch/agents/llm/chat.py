"""Asks a model. Every exchange goes to a JSONL file at once, from which a resumed build takes its replies."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from pathlib import Path

import anyio.from_thread
import openai
from pydantic import BaseModel

from stitch.agents.llm.config import LlmConfig, RoleName
from stitch.agents.llm.prompting import Prompt, estimate_tokens
from stitch.agents.llm.request import complete
from stitch.agents.state import BuildState
from stitch.errors import HarnessError, UsageError
from stitch.llm.replies import BadReply, without_reasoning
from stitch.llm.server import OPENAI_KEY, Server
from stitch.progress import Progress

# After this many requests in a row without an answer, a model is not asked again.
MAX_SILENCES = 2
# Asked for once a server's own limit has cut a reply off. Some stop at 1024 tokens unless told otherwise.
ROOMY_TOKENS = 32_768

_TOO_LONG = re.compile(r"context|too long|too large|too many tokens|maximum.{0,30}(length|tokens)", re.I)


class Exchange(BaseModel):
    """A request and its reply, in the chat format that trainers read. With an `error` there is no reply."""

    number: int
    role: RoleName
    skill: str
    subject: str
    model: str
    messages: list[dict[str, str]]
    reply: str = ""
    finish_reason: str = ""
    error: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    dollars: float = 0.0
    seconds: float = 0.0


@contextlib.contextmanager
def taking_keys(config: LlmConfig) -> Iterator[dict[str, str]]:
    """Takes the keys out of the environment meanwhile, so that no compiler or other child inherits them."""
    names = {OPENAI_KEY, *filter(None, (endpoint.api_key_env for endpoint in config.roles.values()))}
    keys = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield {name: key.strip() for name, key in keys.items() if key.strip()}
    finally:
        os.environ.update(keys)


@dataclass
class Chat:
    """One build's requests to its models, with their budget and their transcript."""

    config: LlmConfig
    keys: dict[str, str]
    transcript: Path
    progress: Progress

    def __post_init__(self) -> None:
        self.exchanges = _read_transcript(self.transcript)
        self._servers = {role: Server.of(endpoint, self.keys) for role, endpoint in self.config.roles.items()}

    def why_not(self, role: RoleName, state: BuildState) -> str:
        """Why the role's model cannot be asked now. Empty if it can."""
        budget, used = self.config.budget, self.used(state)
        limits = {
            "turns": (len(used), budget.turns),
            "seconds": (state.model_seconds, budget.seconds),
            "tokens": (sum(x.input_tokens + x.output_tokens for x in used), budget.tokens),
            "dollars": (sum(x.dollars for x in used), budget.dollars),
        }
        for unit, (spent, limit) in limits.items():
            if limit is not None and spent >= limit:
                return f"the budget of {limit:g} {unit} is spent"
        model = self.config.roles[role].model
        latest = [exchange for exchange in used if exchange.model == model][-MAX_SILENCES:]
        if len(latest) == MAX_SILENCES and all(exchange.error for exchange in latest):
            return f"{model} did not answer {MAX_SILENCES} requests in a row ({latest[-1].error})"
        return ""

    def used(self, state: BuildState) -> list[Exchange]:
        """The exchanges that `state` has consumed. A resumed build has saved ones beyond those."""
        return [exchange for exchange in self.exchanges if exchange.number in state.exchanges]

    def turns_left(self, state: BuildState) -> int:
        return self.config.budget.turns - len(self.used(state))

    def ask(self, role: RoleName, prompts: Sequence[Prompt], state: BuildState) -> str:
        """The answer to the first of `prompts` that fits the model. Raises BadReply if it is of no use."""
        (answer,) = self.ask_together(role, [prompts], state)
        if isinstance(answer, BadReply):
            raise answer
        return answer

    def ask_together(
        self, role: RoleName, requests: Sequence[Sequence[Prompt]], state: BuildState
    ) -> list[str | BadReply]:
        """As `ask` for each of `requests`, which are sent side by side."""
        unused = [x for x in self.exchanges if x.number not in state.exchanges and not x.error]
        found: dict[int, Exchange] = {}
        for position, (prompt, *_) in enumerate(requests):
            wanted = (role, prompt.skill, prompt.subject)
            if saved := next((x for x in unused if (x.role, x.skill, x.subject) == wanted), None):
                found[position] = saved
                unused.remove(saved)
        if missing := [position for position in range(len(requests)) if position not in found]:
            several = f", {len(missing)} requests" if len(missing) > 1 else ""
            with self.progress.stage("ask", f"the {role}, {self.config.roles[role].model}{several}"):
                found |= self._send(role, {x: requests[x] for x in missing}, state)
        exchanges = [found[position] for position in range(len(requests))]
        state.exchanges += [exchange.number for exchange in exchanges]
        state.model_seconds += max(exchange.seconds for exchange in exchanges)
        return list(map(_answer_in, exchanges))

    def _send(
        self, role: RoleName, requests: Mapping[int, Sequence[Prompt]], state: BuildState
    ) -> dict[int, Exchange]:
        """Saves each exchange as it ends, so that a kill loses only those that are under way."""
        seconds, done = self.config.budget.seconds - state.model_seconds, {}
        # Only an asynchronous request can be cancelled. Its loop gets a thread, as a notebook runs its own.
        with anyio.from_thread.start_blocking_portal() as portal:
            futures = {
                portal.start_task_soon(self._request, role, x, seconds): key for key, x in requests.items()
            }
            for future in as_completed(futures):
                exchange = done[futures[future]] = future.result()
                exchange.number = len(self.exchanges) + 1
                self.exchanges.append(exchange)
                with self.transcript.open("a", encoding="utf-8") as file:
                    file.write(exchange.model_dump_json() + "\n")
        return done

    async def _request(self, role: RoleName, prompts: Sequence[Prompt], seconds_left: float) -> Exchange:
        endpoint, server, began = self.config.roles[role], self._servers[role], time.monotonic()
        exchange = Exchange(
            number=0,
            role=role,
            skill=prompts[0].skill,
            subject=prompts[0].subject,
            model=endpoint.model,
            messages=[],
            error=f"the shortest prompt is longer than max_prompt_tokens, {endpoint.max_prompt_tokens}",
        )
        fitting = [prompt for prompt in prompts if prompt.tokens <= endpoint.max_prompt_tokens]
        for prompt, limit in itertools.product(fitting, self._reply_limits(role)):
            exchange.messages = prompt.messages
            try:
                seconds = seconds_left - (time.monotonic() - began)
                reply = await complete(server, prompt.messages, seconds, limit, endpoint.temperature)
            except Exception as error:  # A server that is not what it claims to be can cause any kind.
                exchange.error, status = self._explained(error, server), getattr(error, "status_code", None)
                is_guess = limit != endpoint.max_tokens
                if status in (400, 413, 422) and (is_guess or _TOO_LONG.search(exchange.error)):
                    continue
                break
            exchange.error, exchange.reply = "", self._redacted(reply.text)
            exchange.finish_reason = reply.finish_reason
            exchange.input_tokens = reply.input_tokens or prompt.tokens
            exchange.output_tokens = reply.output_tokens or estimate_tokens(exchange.reply)
            cost = exchange.input_tokens * (endpoint.input_price or 0)
            exchange.dollars = (cost + exchange.output_tokens * (endpoint.output_price or 0)) / 1e6
            break
        exchange.seconds = time.monotonic() - began
        return exchange

    def _reply_limits(self, role: RoleName) -> list[int | None]:
        """The values of max_tokens to try in turn. None is the server's own, which fits its context."""
        endpoint = self.config.roles[role]
        was_cut_short = any(
            x.model == endpoint.model and x.finish_reason == "length" and x.output_tokens < ROOMY_TOKENS
            for x in self.exchanges
        )
        return [ROOMY_TOKENS, None] if was_cut_short and not endpoint.max_tokens else [endpoint.max_tokens]

    def _explained(self, error: Exception, server: Server) -> str:
        """A failed request in words. Raises for a fault in the settings, which no retry can cure."""
        endpoint, words = server.settings, self._redacted(" ".join(str(error).split()))[:300]
        status = getattr(error, "status_code", None)
        has_answered = any(x.model == endpoint.model and not x.error for x in self.exchanges)
        if status in (401, 403):
            raise UsageError(f"The server refused the key: {words}", server.key_advice) from None
        if not has_answered and status in (400, 404, 422) and not _TOO_LONG.search(words):
            raise UsageError(
                f"The server refused a request for the model {endpoint.model}: {words}",
                "Check the model's name and the base URL, which often ends in /v1.",
            ) from None
        if isinstance(error, TimeoutError):
            return f"the budget of {self.config.budget.seconds:g} seconds ran out"
        if isinstance(error, openai.APITimeoutError):
            return "the request timed out"
        if not has_answered and isinstance(error, openai.APIConnectionError):
            raise HarnessError(
                f"Cannot reach {endpoint.model}: {self._redacted(str(error.__cause__ or error))}",
                "Start it, or correct the base URL.",
            ) from None
        return words or type(error).__name__

    def _redacted(self, text: str) -> str:
        # A short key is a placeholder for a local server, and would match innocent text.
        for key in (key for key in self.keys.values() if len(key) >= 8):
            text = text.replace(key, "[key]")
        return text


def _answer_in(exchange: Exchange) -> str | BadReply:
    if exchange.error:
        return BadReply(f"no answer came: {exchange.error}")
    if exchange.finish_reason == "length":
        return BadReply("the reply was cut off at the limit of tokens")
    return without_reasoning(exchange.reply) or BadReply("the reply was empty")


def _read_transcript(path: Path) -> list[Exchange]:
    """The saved exchanges. A last line that a kill cut off is removed from the file."""
    with path.open("a+b") as file:
        file.seek(0)
        whole = file.read()
        whole = whole[: whole.rfind(b"\n") + 1]
        file.truncate(len(whole))
    return [Exchange.model_validate_json(line) for line in whole.splitlines()]
