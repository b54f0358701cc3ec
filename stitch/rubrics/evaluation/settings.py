"""How a reward sets up the judge: one seed for a whole group of candidates, and the limits on each."""

import torch

from stitch.settings import StrictModel
from stitch.verify.client.prespawn import SERVICE, Workers
from stitch.verify.client.session import Session
from stitch.verify.reference import Reference
from stitch.verify.verifier import Judge
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import Launch


class EvaluationSettings(StrictModel):
    """What all candidates of a group are judged under. `lenient` looks only at a module's output."""

    device: str
    seed: int
    timeout: float
    timed: bool
    sanitize: bool
    lenient: bool = False
    memory_bytes: int | None = None

    def workers(self, device: torch.device) -> Workers:
        return Workers(device.type, Launch(SERVICE, memory_bytes=self.memory_bytes))

    def judge(self, reference: Reference, device: torch.device, shared: Session | None = None) -> Judge:
        """A judge for one candidate, in a new worker unless one is `shared`. All make the same draws."""
        workers = shared or self.workers(device)
        return Judge(reference, device, self.seed, workers, self.timeout, GpuLock.of(device))


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""
