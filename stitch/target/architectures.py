"""The GPU architectures that stitch builds for: what a build may use on each, and its limits."""

from dataclasses import dataclass
from typing import Literal

from stitch.toolchain.recipes import arch_number

# TMA: bulk tensor copies. WGMMA: warpgroup matrix instructions. Clusters: blocks that reach each other's
# shared memory. PDL: programmatic dependent launch. FP8: 8-bit floats on the tensor cores.
Feature = Literal["tma", "wgmma", "clusters", "pdl", "fp8"]

# Tensor cores truncate as they add, so a much longer sum drifts by more than its operands were rounded.
MAX_TENSOR_CORE_K = 2**16


@dataclass(frozen=True)
class Limits:
    """What one block may take of an SM. The defaults hold on every GPU from sm_80 on."""

    shared_bytes: int = 99 * 1024
    # The driver takes this much more shared memory for each resident block.
    reserved_shared_bytes: int = 1024
    registers: int = 65536
    thread_registers: int = 255
    threads: int = 1024

    def blocks_per_sm(self, shared_bytes: int) -> int:
        """How many blocks of `shared_bytes` each fit in an SM's shared memory."""
        return (self.shared_bytes + self.reserved_shared_bytes) // (shared_bytes + self.reserved_shared_bytes)

    def shared_bytes_each(self, blocks: int) -> int:
        """The most shared memory that each may take, if `blocks` are to share an SM."""
        return (self.shared_bytes + self.reserved_shared_bytes) // blocks - self.reserved_shared_bytes


@dataclass(frozen=True)
class Architecture:
    """A range of compute capabilities that stitch treats alike."""

    name: str
    features: frozenset[Feature]
    limits: Limits


# A build for any target but sm_90 carries PTX and runs on later GPUs too, so it keeps the default limits.
SM80 = Architecture("sm_80 to sm_88", frozenset(), Limits())
SM89 = Architecture("sm_89", frozenset({"fp8"}), Limits())
SM90 = Architecture(
    "sm_90", frozenset({"tma", "wgmma", "clusters", "pdl", "fp8"}), Limits(shared_bytes=227 * 1024)
)
# The hardware has TMA and clusters too, but the kernels that use them are written for sm_90a.
SM100 = Architecture("sm_100 and later", frozenset({"pdl", "fp8"}), Limits())


def architecture_of(arch: str) -> Architecture:
    """The architecture of a target such as `sm_86`."""
    number = arch_number(arch)
    if number < 89:
        return SM80
    return {89: SM89, 90: SM90}.get(number, SM100)
