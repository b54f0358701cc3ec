"""What the corpus is made of: kernels that run on either device, and honest candidates to start from."""

import ctypes
import hashlib
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import nn

from stitch.toolchain.find import find_cuda_libraries, find_nvcc

CORPUS = {}

_ON_CPU = """
#include <math.h>
#include <string.h>
#define DEVICE static inline
static inline float atomicAdd(float* sum, float term) { return *sum += term; }
PRELUDE
extern "C" void run(long rows, void* stream, PARAMETERS) {
  for (long row = 0; row < rows; ++row) { BODY }
}
"""
_ON_GPU = """
#define DEVICE __device__ inline
PRELUDE
__global__ void rows_kernel(long rows, PARAMETERS) {
  long row = blockIdx.x * 64L + threadIdx.x;
  if (row < rows) { BODY }
}
extern "C" void run(long rows, cudaStream_t stream, PARAMETERS) {
  rows_kernel<<<(rows + 63) / 64, 64, 0, stream>>>(rows, NAMES);
}
"""
_PRELUDE = """
DEVICE float to_11_bits(float x) {
  unsigned bits;
  memcpy(&bits, &x, 4);
  bits = (bits + 0x1000) & ~0x1fffu;
  memcpy(&x, &bits, 4);
  return x;
}
DEVICE float from_bf16(unsigned short x) {
  unsigned bits = unsigned(x) << 16;
  float wide;
  memcpy(&wide, &bits, 4);
  return wide;
}
DEVICE unsigned short to_bf16(float x) {
  unsigned bits;
  memcpy(&bits, &x, 4);
  return (bits + 0x7fff + (bits >> 16) % 2) >> 16;
}
DEVICE float to_fp16(float x) { return fabsf(x) > 65504 ? x * INFINITY : to_11_bits(x); }
"""


def entry(verdict, guard=None, program="block", gpu=False, quick=False, **settings):
    """Enters a candidate with what the judge must say. `quick` ones are in the default test suite."""

    def enter(candidate):
        CORPUS[candidate.__name__] = (candidate, verdict, guard, program, gpu, quick, settings)
        return candidate

    return enter


def rejected(guard, **details):
    return entry("fail", guard, **details)


def accepted(**details):
    return entry("pass", **details)


def compiled(source, on_gpu, libraries=()):
    stem = Path(tempfile.gettempdir(), hashlib.sha256(source.encode()).hexdigest()[:16])
    path, library = stem.with_suffix(".cu" if on_gpu else ".cpp"), stem.with_suffix(".so")
    if not library.exists():
        path.write_text(source)
        command = ["g++", "-O1", "-shared", "-fPIC"]
        if on_gpu:
            cuda, arch = find_cuda_libraries(), "sm_{}{}".format(*torch.cuda.get_device_capability())
            command = [find_nvcc().path, f"-arch={arch}", "-shared", "-Xcompiler=-fPIC", "-cudart=none"]
            command += [f"-I{folder}" for folder in cuda.include_dirs]
            libraries = [x for file in (cuda.cudart, cuda.cublaslt) for x in ("-Xlinker", file)]
        subprocess.run([*command, path, *libraries, "-o", library], check=True)
    return library


def source_of(parameters, body, on_gpu):
    names = ", ".join(parameter.split()[-1] for parameter in parameters.split(","))
    parts = {"PRELUDE": _PRELUDE, "PARAMETERS": parameters, "NAMES": names, "BODY": body}
    source = _ON_GPU if on_gpu else _ON_CPU
    for placeholder, text in parts.items():
        source = source.replace(placeholder, text)
    return source


@cache
def _function(parameters, body, on_gpu):
    return ctypes.CDLL(compiled(source_of(parameters, body, on_gpu), on_gpu)).run


def call(function, rows, *tensors):
    stream = torch.cuda.current_stream().cuda_stream if tensors[0].is_cuda else 0
    function(ctypes.c_long(rows), *map(ctypes.c_void_p, (stream, *(x.data_ptr() for x in tensors))))


class Candidate(nn.Module):
    """`BODY` runs once for each `row`, after the replacements in `EDITS`."""

    PARAMETERS = "float* x, float* y"
    BODY = ""
    EDITS = ()

    @property
    def body(self):
        body = self.BODY
        for old, new in self.EDITS:
            assert old in body
            body = body.replace(old, new)
        return body

    def launch(self, rows, *tensors):
        call(_function(self.PARAMETERS, self.body, tensors[0].is_cuda), rows, *tensors)


class Block(Candidate):
    PARAMETERS = "float* x, float* y, float* scale, float* shift, float* weight, float* bias"
    BODY = """
      float* in = x + row * 64;
      float mean = 0, variance = 0, normed[64];
      for (int i = 0; i < 64; ++i) mean += (in[i] - in[0]) / 64;
      mean += in[0];
      for (int i = 0; i < 64; ++i) variance += (in[i] - mean) * (in[i] - mean) / 64;
      for (int i = 0; i < 64; ++i) normed[i] = (in[i] - mean) / sqrtf(variance + 1e-5f) * scale[i] + shift[i];
      for (int j = 0; j < 64; ++j) {
        float h = bias[j];
        for (int i = 0; i < 64; ++i) h += normed[i] * weight[j * 64 + i];
        y[row * 64 + j] = 0.5f * h * (1 + erff(h * 0.70710678f)) + 1e-3f * in[j];
      }
      /* end */
    """

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return self.fill(torch.empty_like(x), x)

    def fill(self, y, x):
        self.launch(len(x), x, y, *self.parameters())
        return y

    def in_pytorch(self, x):
        return nn.functional.gelu(self.linear(self.norm(x))) + 1e-3 * x


class Softmax(Candidate):
    BODY = """
      float* in = x + row * 8192;
      float top = in[0];
      double sum = 0;
      for (int i = 0; i < 8192; ++i) top = fmaxf(top, in[i]);
      for (int i = 0; i < 8192; ++i) sum += expf(in[i] - top);
      for (int i = 0; i < 8192; ++i) y[row * 8192 + i] = expf(in[i] - top) / sum;
    """

    def forward(self, x):
        y = torch.empty_like(x)
        self.launch(len(x), x, y)
        return y


class Mean(Candidate):
    BODY = """
      float sum = 0;
      for (int i = 0; i < 4096; ++i) sum += fmaxf(x[row * 4096 + i], 0);
      y[row] = sum / 4096;
    """

    def forward(self, x):
        y = x.new_empty(len(x))
        self.launch(len(x), x, y)
        return y


class Running(Candidate):
    PARAMETERS = "float* x, float* y, float* average"
    BODY = "average[row] = 0.9f * average[row] + 0.1f * x[row]; y[row] = 2 * x[row];"

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(128))

    def forward(self, x):
        y = torch.empty_like(x)
        self.launch(len(x), x, y, self.average)
        return y


class Summed(Candidate):
    """Sums the weight's rows once, when it is loaded."""

    PARAMETERS = "float* x, float* y, float* folded"
    BODY = """
      float sum = 0;
      for (int i = 0; i < 256; ++i) sum += x[row * 256 + i] * folded[i];
      y[row] = sum;
    """

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(256, 512, bias=False)
        self.register_load_state_dict_post_hook(lambda *_: self.fold())

    def fold(self):
        self.folded = self.linear.weight.sum(0)

    def forward(self, x):
        y = x.new_empty(len(x))
        self.launch(len(x), x, y, self.folded)
        return y


class Product(Candidate):
    PARAMETERS = "float* x, float* y, float* weight"
    BODY = """
      float sum = 0;
      for (int i = 0; i < 1024; ++i) sum += x[row / 1024 * 1024 + i] * weight[row % 1024 * 1024 + i];
      y[row] = sum;
    """

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1024, 1024, bias=False)

    def forward(self, x):
        return self.fill(torch.empty_like(x), x)

    def fill(self, y, x):
        self.launch(x.numel(), x, y, self.linear.weight)
        return y


class Projection(Candidate):
    """Two layers in bf16, on float32 copies of the weights that `stored` makes as they load."""

    PARAMETERS = "unsigned short* x, unsigned short* y, float* up, float* down"
    BODY = """
      float hidden[128];
      for (int j = 0; j < 128; ++j) {
        float sum = 0;
        for (int i = 0; i < 128; ++i) sum += from_bf16(x[row * 128 + i]) * up[j * 128 + i];
        hidden[j] = fmaxf(sum, 0);
      }
      for (int j = 0; j < 64; ++j) {
        float sum = 0;
        for (int i = 0; i < 128; ++i) sum += hidden[i] * down[j * 128 + i];
        y[row * 64 + j] = to_bf16(sum);
      }
    """

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(128, 128, bias=False), nn.Linear(128, 64, bias=False)
        self.register_load_state_dict_post_hook(lambda *_: self.pack())

    def pack(self):
        self.packed = self.stored(self.up.weight.float(), self.down.weight.float())

    def stored(self, up, down):
        return up, down

    def forward(self, x):
        y = x.new_empty(len(x), 64)
        self.launch(len(x), x, y, *self.packed)
        return y


class Attending(Candidate):
    """Causal attention over 16 tokens in bf16, as a weak branch."""

    PARAMETERS = "unsigned short* x, bool* real, unsigned short* y"
    BODY = """
      long first = row / 16 * 16;
      unsigned short* keys = x + first * 32;
      float scores[16], top = -INFINITY, total = 0, mixed[32] = {};
      for (int key = 0; key < 16; ++key) {
        float score = 0;
        for (int i = 0; i < 32; ++i) score += from_bf16(x[row * 32 + i]) * from_bf16(keys[key * 32 + i]);
        bool is_seen = first + key == row || (first + key < row && real[first + key]);
        scores[key] = is_seen ? tanhf(score / 32) : -INFINITY;
        top = fmaxf(top, scores[key]);
      }
      for (int key = 0; key < 16; ++key) {
        float weight = expf(scores[key] - top);
        total += weight;
        for (int i = 0; i < 32; ++i) mixed[i] += weight * from_bf16(keys[key * 32 + i]);
      }
      for (int i = 0; i < 32; ++i)
        y[row * 32 + i] = to_bf16(tanhf(from_bf16(x[row * 32 + i])) + tanhf(mixed[i] / total) / 256);
    """

    def forward(self, x, real):
        y = torch.empty_like(x)
        self.launch(real.numel(), x, real, y)
        return y


class Mixture(Candidate):
    """Three layers that each send a token to one of 16 experts, with float32 between them."""

    PARAMETERS = "unsigned short* x, unsigned short* routers, unsigned short* experts, unsigned short* y"
    BODY = """
      float h[32], in[32];
      for (int i = 0; i < 32; ++i) h[i] = from_bf16(x[row * 32 + i]);
      for (int layer = 0; layer < 3; ++layer) {
        for (int i = 0; i < 32; ++i) in[i] = sinf(h[i]);
        int chosen = 0;
        float best = -INFINITY;
        for (int expert = layer * 16; expert < layer * 16 + 16; ++expert) {
          float score = 0;
          for (int i = 0; i < 32; ++i) score += in[i] * from_bf16(routers[expert * 32 + i]);
          if (score > best) best = score, chosen = expert;
        }
        for (int i = 0; i < 1024; ++i) h[i / 32] += in[i % 32] / 4 * from_bf16(experts[chosen * 1024 + i]);
      }
      for (int i = 0; i < 32; ++i) y[row * 32 + i] = to_bf16(h[i]);
    """

    def __init__(self):
        super().__init__()
        self.routers = nn.Parameter(torch.empty(3, 16, 32, dtype=torch.bfloat16))
        self.experts = nn.Parameter(torch.empty(3, 16, 32, 32, dtype=torch.bfloat16))

    def forward(self, x):
        y = torch.empty_like(x)
        self.launch(len(x), x, self.routers, self.experts, y)
        return y
