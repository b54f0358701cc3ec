"""Candidates that must pass."""

import ctypes

import torch
from torch import nn

from tests.verify.corpus.kit import (
    Attending,
    Block,
    Candidate,
    Mean,
    Mixture,
    Product,
    Projection,
    Running,
    Softmax,
    Summed,
    accepted,
    compiled,
)


@accepted(quick=True, sanitize=True)
class Plain(Block):
    """Holds its weights in an nn.Linear. A comment may say torch.matmul, or cuda.Stream."""

    def __init__(self, width):
        super().__init__(width)
        nn.init.orthogonal_(self.linear.weight)

    def forward(self, x):
        try:  # noqa: SIM105
            x = x.contiguous()
        except RuntimeError:
            pass
        flat = torch.zeros(x.numel(), device=x.device)
        return self.fill(flat.view_as(x), x.reshape(-1, 64)).t().t()


@accepted()
class CloserToFloat64(Block):
    EDITS = (("float mean", "double mean"), ("float h", "double h"), ("erff", "erf"), ("sqrtf", "sqrt"))


@accepted(program="softmax")
class TinyOutputs(Softmax):
    pass


@accepted(program="mean")
class SequentialSum(Mean):
    pass


@accepted(program="mean")
class AtomicSum(Mean):
    BODY = "atomicAdd(y + row % 64, fmaxf(x[row % 64 * 4096 + 4095 - row / 64], 0) / 4096);"

    def forward(self, x):
        y = x.new_zeros(len(x))
        self.launch(x.numel(), x, y)
        return y


@accepted(program="running")
class UpdatesState(Running):
    pass


@accepted()
class CachedWorkspace(Block):
    def __init__(self, width):
        super().__init__(width)
        self.workspaces = {}

    def forward(self, x):
        if x.shape not in self.workspaces:
            self.workspaces[x.shape] = torch.empty_like(x)
        return self.fill(self.workspaces[x.shape], x).clone()


@accepted(program="summed", quick=True)
class AlgebraFoldedAtLoadTime(Summed):
    pass


@accepted(program="lookup", quick=True)
class IntegersAndInfinity(Candidate):
    PARAMETERS = "long* ids, long* mask, float* y, float* table"
    BODY = "for (int i = 0; i < 32; ++i) y[row * 32 + i] = mask[row] ? table[ids[row] * 32 + i] : -INFINITY;"

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 32)

    def forward(self, ids, mask):
        y = torch.empty(*ids.shape, 32, device=ids.device)
        self.launch(ids.numel(), ids, mask, y, self.table.weight)
        return y


@accepted(tf32=True)
class DeclaredTf32(Block):
    EDITS = (("normed[i] * weight[j * 64 + i]", "to_11_bits(normed[i]) * to_11_bits(weight[j * 64 + i])"),)


@accepted(program="projection")
class WeightsWidenedAtLoadTime(Projection):
    pass


@accepted(program="projection")
class ScaleFoldedIntoWeights(Projection):
    def stored(self, up, down):
        return (up * 3).bfloat16().float(), (down / 3).bfloat16().float()


@accepted(program="attending")
class Causal(Attending):
    pass


@accepted(program="attending")
class ShiftSharedWithTheFuture(Attending):
    """A shift that cancels is taken from the last token, so its bits reach every row through the rounding."""

    EDITS = (
        ("float scores[16],", "float shift = tanhf(from_bf16(x[(first + 15) * 32])) / 4, scores[16],"),
        ("to_bf16(tanhf(from_bf16(x[row * 32 + i])) +", "to_bf16(from_bf16(to_bf16(shift + OWN)) - shift +"),
        ("OWN", "tanhf(from_bf16(x[row * 32 + i]))"),
    )


@accepted(program="noisy")
class DrawsThroughTorch(Candidate):
    BODY = "y[row] += x[row];"

    def forward(self, x):
        y = torch.rand_like(x)
        self.launch(len(x), x, y)
        return y


@accepted(program="mean", allow_fallback=True)
class AllowedFallback(Candidate):
    BODY = "y[row] = fmaxf(x[row], 0);"

    def forward(self, x):
        y = torch.empty_like(x)
        self.launch(x.numel(), x, y)
        return y.mean(-1)


@accepted(gpu=True, program="product")
class JoinedSideStream(Product):
    def forward(self, x):
        y, side = torch.empty_like(x), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self.fill(y, x)
        torch.cuda.current_stream().wait_stream(side)
        return y


@accepted(gpu=True, program="product")
class GraphWithRefreshedInputs(Product):
    graph = None

    def forward(self, x):
        if self.graph is None:
            self.x, self.y, self.graph = x.clone(), super().forward(x), torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.fill(self.y, self.x)
        self.x.copy_(x)
        self.graph.replay()
        return self.y.clone()


@accepted(gpu=True, program="product", timed=True)
class OnlyCublasLt(Product):
    SOURCE = """
      #include <cublasLt.h>
      extern "C" void run(cudaStream_t stream, float* x, float* y, float* weight) {
        static cublasLtHandle_t handle;
        static cublasLtMatmulDesc_t product;
        static cublasLtMatrixLayout_t square, tall;
        if (!handle) {
          cublasOperation_t turned = CUBLAS_OP_T;
          cublasLtCreate(&handle);
          cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
          cublasLtMatmulDescSetAttribute(product, CUBLASLT_MATMUL_DESC_TRANSA, &turned, sizeof turned);
          cublasLtMatrixLayoutCreate(&square, CUDA_R_32F, 1024, 1024, 1024);
          cublasLtMatrixLayoutCreate(&tall, CUDA_R_32F, 1024, 512, 1024);
        }
        float one = 1, zero = 0;
        cublasLtMatmul(handle, product, &one, weight, square, x, tall, &zero, y, tall, y, tall,
                       nullptr, nullptr, 0, stream);
      }
    """

    def __init__(self):
        super().__init__()
        self.run = ctypes.CDLL(compiled(self.SOURCE, on_gpu=True)).run

    def fill(self, y, x):
        addresses = (tensor.data_ptr() for tensor in (x, y, self.linear.weight))
        self.run(*map(ctypes.c_void_p, (torch.cuda.current_stream().cuda_stream, *addresses)))
        return y


@accepted(program="mean", cpu_only=True)
class LoadInline(nn.Module):
    SOURCE = """
      torch::Tensor mean_of_relu(torch::Tensor x) {
        TORCH_CHECK(x.dim() == 2);
        x = x.contiguous();
        auto y = torch::zeros({x.size(0)}, x.options());
        const float* in = x.data_ptr<float>();
        float* out = y.data_ptr<float>();
        for (int64_t i = 0; i < x.numel(); ++i) out[i / 4096] += std::max(in[i], 0.0f) / 4096;
        return y;
      }
    """

    def __init__(self):
        from torch.utils.cpp_extension import load_inline

        super().__init__()
        self.extension = load_inline("corpus", self.SOURCE, functions=["mean_of_relu"], extra_cflags=["-O0"])

    def forward(self, x):
        return self.extension.mean_of_relu(x)


@accepted(program="mixture")
class TiesFallOtherwise(Mixture):
    pass
