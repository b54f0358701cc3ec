"""One request to a language model, with a deadline that covers its retries."""

import os

import anyio.from_thread
import langsmith
import openai
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI

from stitch.llm.server import Server


def complete(
    server: Server,
    messages: list[dict[str, str]],
    seconds: float,
    max_tokens: int | None,
    temperature: float | None,
) -> AIMessage:
    """Gets one reply. Raises TimeoutError after `seconds`, even within a reply or between retries."""

    async def screen(request: object) -> None:
        server.screen(request)

    async def send() -> AIMessage:
        proxy = os.environ.get("OPENAI_PROXY") or None
        async with openai.DefaultAsyncHttpxClient(
            event_hooks={"request": [screen]}, proxy=proxy
        ) as connection:
            client = ChatOpenAI(
                **server.client_arguments,
                model=server.settings.model,
                http_async_client=connection,
                openai_proxy=None,
                http_socket_options=(),
                temperature=temperature,
                use_responses_api=False,
                # Only OpenAI's own service is sure to know the newer name for the limit.
                max_completion_tokens=max_tokens if server.is_openai else None,
                extra_body={"max_tokens": max_tokens} if max_tokens and not server.is_openai else None,
            )
            # Tracing would send the prompt to a second service whenever the environment asks for it.
            with langsmith.tracing_context(enabled=False), anyio.fail_after(seconds):
                return await client.ainvoke(messages)

    # Only an asynchronous request can be cancelled. Its loop gets a thread, since a notebook runs its own.
    with anyio.from_thread.start_blocking_portal() as portal:
        return portal.call(send)
