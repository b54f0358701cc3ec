"""What the judge tells a worker about a Python candidate. The program itself stays with the judge."""

from pydantic import BaseModel

from stitch.ir.graph import Precision
from stitch.ir.signature import Signature


class ModuleSpec(BaseModel):
    """`init_arguments` is a pickle in base 64. `state_dict_names` maps each name to the key of its weight."""

    path: str
    init_arguments: str
    signature: Signature
    precision: Precision
    evaluate: bool
    allow_fallback: bool
    dtypes: dict[str, str]
    state_dict_names: dict[str, str]
    state_keys: list[str]
