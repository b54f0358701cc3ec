"""What all strategies share."""

from pydantic import BaseModel, ConfigDict


class KernelConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def __str__(self) -> str:
        settings = self.model_dump()
        name = settings.pop("name")
        return f"{name}({', '.join(f'{key}={value}' for key, value in settings.items())})"
