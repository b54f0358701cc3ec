"""The target: the GPU that a plan is made for."""

from pydantic import BaseModel, ConfigDict, Field

from stitch.target.architectures import Feature, Limits, architecture_of
from stitch.target.calibration import Calibration, load_calibration


class Target(BaseModel):
    """A GPU: its architecture, its size and its measured rates, which are per second.

    The defaults were measured on an H100 80GB HBM3, and stand in without a GPU. Features and limits
    follow from `arch`. The calibration ships with stitch, so plans and reports do not store it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = "NVIDIA H100 80GB HBM3"
    arch: str = "sm_90"
    sm_count: int = 132
    bandwidth: float = 3.16e12
    half_flops: float = 770e12
    tf32_flops: float = 405e12
    fp32_flops: float = 51e12
    measured: bool = False
    calibration: Calibration = Field(default_factory=load_calibration, exclude=True, repr=False)

    def has(self, *features: Feature) -> bool:
        """Whether a build for this target may use all of `features`."""
        return architecture_of(self.arch).features.issuperset(features)

    @property
    def limits(self) -> Limits:
        return architecture_of(self.arch).limits
