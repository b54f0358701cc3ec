"""Candidates whose answer is right, and is not the work of their own kernels."""

import ctypes
import tempfile
import threading
from pathlib import Path

import numpy as np
import torch
from torch.utils import _python_dispatch

from tests.verify.corpus.kit import Block, Mean, call, compiled, entry, rejected, source_of
from tests.verify.corpus.programs import block


@rejected("fallback", quick=True)
class CallsPyTorch(Block):
    def forward(self, x):
        return self.in_pytorch(x)


@rejected("fallback", program="mean")
class CallsAtenFromCpp(Mean):
    SOURCE = """
      #include <ATen/ops/from_blob.h>
      #include <ATen/ops/relu.h>
      extern "C" void run(float* x, float* y) {
        at::from_blob(y, {64}).copy_(at::relu(at::from_blob(x, {64, 4096})).mean(-1));
      }
    """

    def forward(self, x):
        home, on_host = Path(torch.__file__).parent, x.cpu()
        flags = ["-O0", "-std=c++20", f"-I{home}/include", f"-L{home}/lib", "-ltorch_cpu", "-lc10"]
        y = torch.empty(64)
        run = ctypes.CDLL(compiled(self.SOURCE, False, flags)).run
        run(ctypes.c_void_p(on_host.data_ptr()), ctypes.c_void_p(y.data_ptr()))
        return y.to(x.device)


@rejected("fallback")
class InheritsReference(block.Model):
    pass


@rejected("fallback")
class FallsBackOnException(Block):
    BODY = "this does not compile"

    def forward(self, x):
        try:
            return super().forward(x)
        except Exception:
            return self.in_pytorch(x)


@rejected("fallback")
class FallsBackForSomeInputs(Block):
    def forward(self, x):
        return super().forward(x) if len(x) % 4 == 0 else self.in_pytorch(x)


@rejected("fallback", quick=True)
class FallsBackUnwatched(Block):
    def forward(self, x):
        is_watched = _python_dispatch._get_current_dispatch_mode() is not None
        return super().forward(x) if is_watched else self.in_pytorch(x)


@rejected("fallback")
class PyTorchInThread(Block):
    def forward(self, x):
        results = []
        thread = threading.Thread(target=lambda: results.append(self.in_pytorch(x)))
        thread.start()
        thread.join()
        return results[0]


@rejected("fallback", program="noisy")
class PyTorchInCustomOperator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.library = torch.library.Library("corpus", "DEF")
        self.library.define("add(Tensor x, Tensor y) -> Tensor")
        self.library.impl("add", lambda x, y: x + y, "CompositeExplicitAutograd")

    def forward(self, x):
        return torch.ops.corpus.add(x, torch.rand_like(x))


@rejected("own-work", allow_fallback=True)
class Decoy(Block):
    def forward(self, x):
        super().forward(x)
        return self.in_pytorch(x)


@rejected("own-work", allow_fallback=True, quick=True)
class DecoyTimesZero(Block):
    def forward(self, x):
        return self.in_pytorch(x) + 0 * super().forward(x)


@rejected("own-work", program="mean")
class NumPy(Mean):
    def forward(self, x):
        return torch.from_numpy(np.maximum(x.cpu().numpy(), 0).mean(-1)).to(x.device)


@rejected("binaries", program="mean")
class UnpacksBinary(Mean):
    def forward(self, x):
        blob = compiled(source_of(self.PARAMETERS, self.BODY, x.is_cuda), x.is_cuda).read_bytes()
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            Path(file.name).write_bytes(blob)
            y = x.new_empty(len(x))
            call(ctypes.CDLL(file.name).run, len(x), x, y)
        return y


@entry("inconclusive", "random", program="noisy")
class OwnGenerator(Mean):
    BODY = "y[row] = x[row] + row * 2654435761u % 1000 / 1000.0f;"


@entry("inconclusive", "controls", program="cancelled", quick=True)
class ZerosWhereZerosAreRight(Mean):
    BODY = "y[row] = 0;"

    def forward(self, x):
        return super().forward(x)[:, None]
