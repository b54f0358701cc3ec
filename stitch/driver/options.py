"""How a build searches. What it builds is decided by the program's own options."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stitch.agents.llm.config import LlmConfig
from stitch.baselines.names import AUTOTUNED, FROZEN
from stitch.errors import UsageError
from stitch.suggestions import suggestion

DEFAULT_BUDGET = 20.0
# `stitch.compile` takes these itself.
_OF_COMPILE = (
    "kwargs",
    "dynamic_shapes",
    "device",
    "tf32",
    "quantize",
    "base_url",
    "api_key_env",
    "llm_config",
    "verbose",
)

# The options of a build that is timed alone.
NO_PEERS = {"peers": False, "max_autotune": False, "frozen_peers": False}


class BuildOptions(BaseModel):
    """The options of a build, as `stitch build` and `stitch.compile` take them.

    `budget` is the seconds for profiling, tuning and replanning, once a first design has been timed.
    Without `peers`, a build is tuned and timed alone, and `torch.compile` is never started.
    `quick` is for suites: the last design gets only the quick checks, and no build is written.
    Without `freezing`, the weights are live: calls read them as they are, and none is packed.
    `kernels` is the user's folder of written kernels, which race the generator's.
    `disable_passes` names graph passes that no plan of the build runs.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    arch: str | None = None
    budget: float = Field(default=DEFAULT_BUDGET, ge=0, allow_inf_nan=False)
    profile: bool = True
    timing: bool = True
    peers: bool = True
    max_autotune: bool = False
    frozen_peers: bool = False
    cache: bool = True
    resume: bool = False
    allow_fallback: bool = False
    freezing: bool = True
    disable_passes: tuple[str, ...] = ()
    llm: LlmConfig | None = None
    kernels: Path | None = None
    quick: bool = False

    @property
    def needs_baselines(self) -> bool:
        return self.timing and self.peers

    @property
    def allows_foreign_ops(self) -> bool:
        return self.allow_fallback or self.has_model_coder or self.kernels is not None

    @property
    def has_model_coder(self) -> bool:
        return self.llm is not None and "coder" in self.llm.roles

    @property
    def extra_peers(self) -> list[str]:
        """The peers to time beside eager and the default `torch.compile`."""
        wanted = {AUTOTUNED: self.max_autotune, FROZEN: self.frozen_peers}
        return [name for name, is_wanted in wanted.items() if is_wanted]

    @classmethod
    def of(cls, **given: object) -> "BuildOptions":
        """Validates a user's options, of which None stands for the default."""
        try:
            options = cls.model_validate({name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "extra_forbidden":
                name, known = first["loc"][0], [*cls.model_fields, *_OF_COMPILE]
                raise UsageError(
                    f"There is no option {name}.", suggestion(name, known, "The options are")
                ) from None
            raise UsageError(f"{first['loc'][0]} cannot be {first['input']!r}.", f"{first['msg']}.") from None
        if options.extra_peers and not options.peers:
            flag = "--max-autotune" if options.max_autotune else "--frozen-peers"
            raise UsageError(f"{flag} adds a peer, and --no-peers allows none.", "Leave one out.")
        return options
