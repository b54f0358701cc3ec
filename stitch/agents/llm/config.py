"""Which model plays which role, and what all of them may spend."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import yaml
from pydantic import Field, ValidationError

from stitch.errors import UsageError
from stitch.llm.server import ServerSettings
from stitch.settings import StrictLoader, StrictModel, read_yaml
from stitch.suggestions import suggestion

RoleName: TypeAlias = Literal["planner", "coder", "verifier"]
ROLES: tuple[RoleName, ...] = get_args(RoleName)

_OF_ALL_ROLES = ("budget", "documents", "earlier_winners")
_FIX = "The page on language models shows a config."


class Endpoint(ServerSettings):
    """A role's model. Prices are in dollars for a million tokens. Without `max_tokens`, the server's applies.

    A Coder writes so many `candidates` a round.
    A `compact` Coder is asked only for the device functions of pointwise steps. One for `strategies` is asked
    once for each step, and only to name a strategy.
    """

    temperature: float | None = Field(default=None, ge=0)
    max_tokens: int | None = Field(default=None, gt=0)
    max_prompt_tokens: int = Field(default=24_000, gt=0)
    candidates: int | None = Field(default=None, gt=0, le=64)
    compact: bool = False
    strategies: bool = False
    timeout: float = Field(default=900, gt=0)
    retries: int = Field(default=3, ge=0)
    input_price: float | None = Field(default=None, ge=0)
    output_price: float | None = Field(default=None, ge=0)


class Budget(StrictModel):
    """What all models may spend. A turn is one request, and `seconds` also covers judging their files."""

    turns: int = Field(default=15, ge=0)
    seconds: float = Field(default=1800, ge=0)
    tokens: int | None = Field(default=None, ge=0)
    dollars: float | None = Field(default=None, ge=0)


class LlmConfig(StrictModel):
    """The language models of a build. A role that `roles` lacks is the built-in one.

    With `earlier_winners`, prompts may quote steps that models wrote in other builds, of any program.
    """

    roles: dict[RoleName, Endpoint]
    budget: Budget = Budget()
    documents: tuple[Path, ...] = ()
    earlier_winners: bool = False


def read_config(
    model: str | None, base_url: str | None, path: Path | None, api_key_env: str | None = None
) -> LlmConfig | None:
    """Reads the config at `path`. The other arguments replace the settings that every role inherits."""
    flags = {"model": model, "base_url": base_url, "api_key_env": api_key_env}
    given = {name: value for name, value in flags.items() if value is not None}
    if model is None and path is None:
        if given:
            raise UsageError(
                f"--{min(given).replace('_', '-')} is given without a model.", "Add --llm MODEL."
            )
        return None
    shared = read_yaml(path, _Loader) if path else {}
    # A file that names a key and no server leaves the server to the command line.
    shared = _overridden(shared, given) if "base_url" in shared else shared | given
    _check_keys(shared, [*Endpoint.model_fields, *ROLES, *_OF_ALL_ROLES], "The config")
    _check_keys(shared.get("budget"), list(Budget.model_fields), "The config's budget")
    for name in ROLES:
        _check_keys(shared.get(name), list(Endpoint.model_fields), f"The config's {name}")
    rest = {name: shared.pop(name) for name in _OF_ALL_ROLES if name in shared}
    own = {name: shared.pop(name) for name in ROLES if name in shared}
    roles = {}
    for name in ROLES:
        settings = own.get(name) or {}
        if settings != "built-in" and (name in own or "model" in shared):
            roles[name] = _overridden(shared, settings) if isinstance(settings, dict) else settings
    try:
        config = LlmConfig.model_validate({"roles": roles, **rest})
    except ValidationError as error:
        # The value stays out of the message, as it may be a key in the wrong place.
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"] if part != "roles")
        raise UsageError(f"The language-model settings are wrong at {place}: {first['msg']}.", _FIX) from None
    home = path.parent if path else Path()
    config = config.model_copy(update={"documents": tuple(home / d.expanduser() for d in config.documents)})
    _check(config)
    return config


def _overridden(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Merges settings. A key belongs to its server, so those that name another do not inherit it."""
    if own.get("base_url", inherited.get("base_url")) != inherited.get("base_url"):
        return inherited | {"api_key_env": None} | own
    return inherited | own


class _Loader(StrictLoader):
    """Refuses a blank budget or server, which would lift a limit or send the program to OpenAI."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        for key, value in node.value:
            if value.value == "" and key.value in ("base_url", *Budget.model_fields):
                raise UsageError(
                    f"The config's {key.value} has no value, at line {key.start_mark.line + 1}.",
                    "Give it one, or remove the line.",
                )
        return node


def _check_keys(settings: object, known: list[str], place: str) -> None:
    for key in settings if isinstance(settings, dict) else ():
        if key not in known:
            raise UsageError(f"{place} has no setting {key}.", suggestion(key, known, "Its settings are"))


def _check(config: LlmConfig) -> None:
    if not config.roles:
        raise UsageError("No role has a model.", "Set `model` in the config, or pass --llm MODEL.")
    for name, endpoint in config.roles.items():
        if config.budget.dollars is not None and None in (endpoint.input_price, endpoint.output_price):
            raise UsageError(
                f"There is a budget in dollars, and the {name} has no prices.",
                "Set input_price and output_price.",
            )
    for folder in config.documents:
        if not folder.is_dir():
            raise UsageError(f"The documents folder {folder} does not exist.", "Correct it in the config.")
