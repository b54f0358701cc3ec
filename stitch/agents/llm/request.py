"""One request to a language model, with a deadline that covers its retries.

The reply is streamed. A model may reason for many minutes, and proxies cut a connection that stays silent.
"""

import json
import os
from dataclasses import dataclass
from typing import Any

import anyio
import langsmith
import openai
from langchain_openai import ChatOpenAI

from stitch.llm.server import Server


@dataclass(frozen=True)
class Reply:
    """A model's text. The counts of tokens are zero if the server gave none."""

    text: str
    finish_reason: str
    input_tokens: int
    output_tokens: int


async def complete(
    server: Server,
    messages: list[dict[str, str]],
    seconds: float,
    max_tokens: int | None,
    temperature: float | None,
) -> Reply:
    """Gets one reply. Raises TimeoutError after `seconds`, even within a reply or between retries."""
    # For each try that got a reply: its body if the server ignored `stream`, and otherwise None.
    begun: list[bytes | None] = []

    async def screen(request: object) -> None:
        server.screen(request)

    async def notice(response: Any) -> None:
        if response.is_success:
            is_stream = "text/event-stream" in response.headers.get("content-type", "")
            begun.append(None if is_stream else await response.aread())

    hooks: dict[str, Any] = {"request": [screen], "response": [notice]}
    proxy = os.environ.get("OPENAI_PROXY") or None
    async with openai.DefaultAsyncHttpxClient(event_hooks=hooks, proxy=proxy) as connection:
        client = ChatOpenAI(
            **server.client_arguments,
            model=server.settings.model,
            http_async_client=connection,
            openai_proxy=None,
            http_socket_options=(),
            temperature=temperature,
            use_responses_api=False,
            stream_usage=True,
            # The settings' `timeout` is how long a server may be silent, between chunks too.
            stream_chunk_timeout=None,
            # Only OpenAI's own service is sure to know the newer name for the limit.
            max_completion_tokens=max_tokens if server.is_openai else None,
            extra_body={"max_tokens": max_tokens} if max_tokens and not server.is_openai else None,
        )
        streams = True
        # Tracing would send the prompt to a second service whenever the environment asks for it.
        with langsmith.tracing_context(enabled=False), anyio.fail_after(seconds):
            while True:
                earlier = len(begun)
                try:
                    message = await client.ainvoke(messages, stream=streams)
                    break
                except openai.APIStatusError as error:
                    if not (streams and error.status_code in (400, 422) and "stream" in str(error).lower()):
                        raise
                    streams = False
                except Exception as error:
                    if len(begun) > earlier and (body := begun[-1]) is not None:
                        return _from_body(json.loads(body))
                    # The client itself tries again only until a reply has begun.
                    if len(begun) == earlier:
                        raise
                    if len(begun) > server.settings.retries:
                        raise ConnectionError(f"the reply broke off: {error}") from None
    usage = message.usage_metadata
    counts = (usage["input_tokens"], usage["output_tokens"]) if usage else (0, 0)
    return Reply(message.text, message.response_metadata.get("finish_reason") or "", *counts)


def _from_body(body: Any) -> Reply:
    choice, usage = body["choices"][0], body.get("usage") or {}
    counts = (int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
    return Reply(str(choice["message"].get("content") or ""), choice.get("finish_reason") or "", *counts)
