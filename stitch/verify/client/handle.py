"""What the judge tells a worker about a candidate. The program itself stays with the judge."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from stitch.ir.graph import Precision
from stitch.ir.signature import Signature


@dataclass(frozen=True)
class Handle:
    """A candidate as the worker knows it: `kind` names its runner, which gets `arguments`."""

    name: str
    kind: Literal["library", "module"]
    arguments: Mapping[str, Any] = field(default_factory=dict)


class ModuleSpec(BaseModel):
    """How to load and call a `ModelNew`.

    `init_arguments` is a pickle in base 64. `state_dict_names` maps each name to the key of its weight.
    """

    path: str
    init_arguments: str
    signature: Signature
    precision: Precision
    evaluate: bool
    allow_fallback: bool
    dtypes: dict[str, str]
    state_dict_names: dict[str, str]
    state_keys: list[str]
