"""A language model's server: where it is, and which key and headers it gets."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from stitch.errors import UsageError
from stitch.settings import StrictModel

OPENAI_KEY = "OPENAI_API_KEY"
_OPENAI_URL = "https://api.openai.com/v1"
_OPENAI_SERVICE = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/|$)", re.IGNORECASE)
# The client adds others from the environment, such as the OpenAI account's organisation and project.
_PLAIN_HEADERS = {
    *("host", "accept", "accept-encoding", "authorization", "content-length", "content-type", "user-agent"),
    "x-stainless-raw-response",  # The client's note to itself, which it reads back from the request.
}


class ServerSettings(StrictModel):
    """A model and its server. `api_key_env` names the variable that holds the key for that server."""

    model: str = Field(min_length=1)
    base_url: str | None = Field(default=None, pattern=r"^https?://\S+$")
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_]\w*$")
    timeout: float = Field(default=120, gt=0)
    retries: int = Field(default=2, ge=0)


@dataclass(frozen=True)
class Server:
    """Settings with the environment applied. Without a `key_variable`, no key is sent."""

    settings: ServerSettings
    url: str
    is_openai: bool
    key_variable: str | None
    key: str = field(repr=False)

    @classmethod
    def of(cls, settings: ServerSettings, keys: Mapping[str, str]) -> Server:
        """Resolves the URL, and the key among `keys`. Only OpenAI's service gets one that was not named."""
        from_environment = os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE")
        url = settings.base_url or from_environment or _OPENAI_URL
        is_openai = bool(_OPENAI_SERVICE.match(url))
        variable = settings.api_key_env or (OPENAI_KEY if is_openai else None)
        key = keys.get(variable, "").strip() if variable else ""
        if is_openai and not key:
            raise UsageError(
                f"{variable} is not set.", "Set it, or give the base URL of a server of your own."
            )
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{variable} holds a character that no key has.", "Set it again.")
        return cls(settings, url, is_openai, variable, key)

    @property
    def key_advice(self) -> str:
        """The fix for a refusal of the key."""
        if self.key_variable:
            return f"Check {self.key_variable}{'' if self.key else ', which is not set'}."
        return "This server was sent no key. Name its variable with --api-key-env or api_key_env."

    @property
    def client_arguments(self) -> dict[str, Any]:
        """The arguments for an OpenAI client, which must also pass each request to `screen`."""
        key = self.key or "none"
        return {
            "base_url": self.url,
            "api_key": key,
            # Named, so that no Authorization in OPENAI_CUSTOM_HEADERS takes its place.
            "default_headers": {"Authorization": f"Bearer {key}"},
            "timeout": self.settings.timeout,
            # The client waits and tries again after a 429, a 5xx or a time-out, and obeys Retry-After.
            "max_retries": self.settings.retries,
        }

    def screen(self, request: Any) -> None:
        """Removes from an HTTP request the headers that are for OpenAI's service alone."""
        if not self.is_openai:
            for name in set(request.headers) - _PLAIN_HEADERS:
                del request.headers[name]
