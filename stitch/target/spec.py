"""The GPU as the cost model sees it."""

from pydantic import BaseModel, ConfigDict


class Target(BaseModel):
    """Rates are per second. The defaults were measured on an H100 80GB HBM3, and stand in without a GPU."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = "NVIDIA H100 80GB HBM3"
    arch: str = "sm_90"
    sm_count: int = 132
    bandwidth: float = 3.16e12
    half_flops: float = 770e12
    tf32_flops: float = 405e12
    fp32_flops: float = 51e12
    measured: bool = False

    @property
    def is_hopper(self) -> bool:
        return self.arch.removesuffix("a") == "sm_90"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block may use.

        A build for any target but sm_90 also runs on later GPUs, so it is held to the smallest of them.
        """
        return 1024 * (227 if self.is_hopper else 99)

    def attention_stages(self, head_bytes: int, few_rows: bool) -> int:
        """How many tiles of keys and their values fit in a block of `attention/sm80_flash.cuh`."""
        tile_keys = 64 if few_rows or head_bytes <= 256 else 32
        return self.shared_bytes // (2 * tile_keys * (head_bytes + 32))
