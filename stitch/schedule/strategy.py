"""Strategies: a kernel's name with its settings, as a plan stores them.

The kernels themselves lie above the plan, in `stitch.kernels`. They are plug-ins, which add their classes to
the table here, so that a stored strategy is read back as the class that it was.
"""

import importlib
import pkgutil
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, SerializeAsAny

from stitch.schedule.upgrade import upgrade_strategy

if TYPE_CHECKING:
    from stitch.schedule.plan import FusedPlan, FusedStep, StepVariant

_BUILT_IN_PACKAGE = "stitch.kernels"


class KernelConfig(BaseModel):
    """A kernel with values for its settings, which print as `name(setting=value, ...)`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str

    @property
    def at_example(self) -> "KernelConfig":
        """What runs at the example sizes. Only a strategy that is made of others differs from that."""
        return self

    def variants_in(self, plan: "FusedPlan", step: "FusedStep") -> "tuple[StepVariant, ...]":
        """The step's variants under this strategy. Only a registered kernel knows of any."""
        return ()

    def __str__(self) -> str:
        settings = self.model_dump(exclude={"name"})
        return f"{self.name}({', '.join(f'{key}={value}' for key, value in settings.items())})"


class UnregisteredKernel(KernelConfig):
    """A stored strategy of a kernel that this process lacks. Its plan opens, but gives no source."""

    model_config = ConfigDict(extra="allow")


# By name. `stitch.kernels.kernel.register` adds to it.
REGISTERED: dict[str, type[KernelConfig]] = {}


def config_types() -> dict[str, type[KernelConfig]]:
    """The built-in kernels and any other that has been registered, by name."""
    _import_built_in_kernels()
    return REGISTERED


@cache
def _import_built_in_kernels() -> None:
    package = importlib.import_module(_BUILT_IN_PACKAGE)
    for module in pkgutil.walk_packages(package.__path__, f"{_BUILT_IN_PACKAGE}."):
        importlib.import_module(module.name)


def read_strategy(stored: Any) -> Any:
    """A stored mapping as an instance of the kernel that it names. Any other value comes back as it is."""
    if not isinstance(stored, dict) or not isinstance(stored.get("name"), str):
        return stored
    settings = upgrade_strategy(stored)
    return config_types().get(settings["name"], UnregisteredKernel).model_validate(settings)


Strategy: TypeAlias = Annotated[SerializeAsAny[KernelConfig], BeforeValidator(read_strategy)]
