"""Quantised layers in plain PyTorch, as people write them."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F

from stitch.ir import ops

E4M3 = torch.float8_e4m3fn


def scales(*shape, dtype):
    return (torch.rand(*shape) + 0.5).to(dtype)


class WeightOnly(nn.Module):
    """`codes` is "int4", "signed_int4", "int32_nibbles", "int8", "uint8" or "e4m3". `shift` is None,
    "centre", "offset", "zero" or "integer_zero". Without a `group`, there is a scale for each column.
    """

    def __init__(self, k, n, codes="int4", shift="centre", group=128, dtype=torch.bfloat16, scale_dtype=None):
        super().__init__()
        self.k, self.codes, self.shift, self.group = k, codes, shift, group or k
        self.centre = {"int4": 8, "int32_nibbles": 8, "uint8": 128}.get(codes, 0)
        stored = {
            "int4": lambda: torch.randint(256, (n, k // 2), dtype=torch.uint8),
            "signed_int4": lambda: torch.randint(-128, 128, (n, k // 2), dtype=torch.int8),
            "int32_nibbles": lambda: torch.randint(-(2**31), 2**31, (k // 8, n), dtype=torch.int32),
            "int8": lambda: torch.randint(-128, 128, (n, k), dtype=torch.int8),
            "uint8": lambda: torch.randint(256, (n, k), dtype=torch.uint8),
            "e4m3": lambda: (torch.randn(n, k) * 64).clamp(-448, 448).to(E4M3),
        }
        groups, size = -(-k // (group or k)), 64 if codes in ("int8", "uint8", "e4m3") else 4
        self.register_buffer("stored", stored[codes]())
        self.register_buffer("scale", scales(n, groups, dtype=scale_dtype or dtype) / (size * k**0.5))
        second = torch.randint(16, (n, groups), dtype=torch.int8)
        if shift != "integer_zero":
            second = (second / 3 if shift == "zero" else torch.randn(n, groups) / k**0.5).to(self.scale.dtype)
        self.register_buffer("second", second)

    def unpacked(self):
        w = self.stored
        if self.codes == "int4":
            return torch.stack([w & 15, w >> 4], -1).flatten(1)
        if self.codes == "signed_int4":
            return torch.cat([(w << 4) >> 4, w >> 4], 1)
        if self.codes == "int32_nibbles":
            shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=w.device)
            return (w[:, None] >> shifts[:, None] & 15).flatten(0, 1).T
        return w

    def forward(self, x):
        scale, second = (y.repeat_interleave(self.group, 1)[:, : self.k] for y in (self.scale, self.second))
        w = self.unpacked().to(scale.dtype)
        if self.shift in ("zero", "integer_zero"):
            w = w - second.to(scale.dtype)
        elif self.shift:
            w = w - self.centre
        w = w * scale + second if self.shift == "offset" else w * scale
        return x @ w.to(x.dtype).T


class Narrow(nn.Module):
    """Takes codes and their scales, and multiplies them in 8 bits. `by` is "tensor", "row" or "block"."""

    def __init__(self, k, n, by="row", codes=E4M3, dtype=torch.bfloat16, bias=False):
        super().__init__()
        self.by, self.codes = by, codes
        shape = {"tensor": (1, 1), "row": (n, 1), "block": (-(-n // 128), -(-k // 128))}[by]
        self.register_buffer("stored", self.draw(n, k))
        self.register_buffer("scale", scales(*shape, dtype=torch.float32) / (1024 * k**0.5))
        self.register_buffer("bias", torch.randn(n).to(dtype) if bias else None)
        self.register_buffer("like", torch.zeros((), dtype=dtype))

    def draw(self, *shape):
        return (torch.randn(*shape) * 32).clamp(-127, 127).to(self.codes)

    def inputs(self, m):
        k = self.stored.shape[1]
        shape = {"tensor": (1, 1), "row": (m, 1), "block": (m, -(-k // 128))}[self.by]
        return self.draw(m, k), scales(*shape, dtype=torch.float32)

    def forward(self, x, x_scale):
        (n, k), wide = self.stored.shape, x_scale.dtype
        if self.by == "block":
            a = x.to(wide) * x_scale.repeat_interleave(128, 1)[:, :k]
            y = (
                a
                @ (
                    self.stored.to(wide)
                    * self.scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
                ).T
            )
        else:
            y = x.to(wide) @ self.stored.to(wide).T * x_scale * self.scale.T
        return (y if self.bias is None else y + self.bias).to(self.like.dtype)


class Gated(nn.Module):
    """A gated activation of two such layers."""

    def __init__(self, make):
        super().__init__()
        self.gate, self.up = make(), make()

    def forward(self, *x):
        return nn.functional.silu(self.gate(*x)) * self.up(*x)


class Side(nn.Module):
    """Several layers in one build. Each takes a tuple of the inputs, or `count` of them."""

    def __init__(self, layers, count=None):
        super().__init__()
        self.layers, self.count = nn.ModuleList(layers), count

    def forward(self, *inputs):
        if self.count:
            inputs = [inputs[at : at + self.count] for at in range(0, len(inputs), self.count)]
        return [layer(*own) for layer, own in zip(self.layers, inputs, strict=True)]


def attend(q, k, v, scales, causal=True):
    dtype = torch.float64 if scales.dtype == torch.float64 else torch.bfloat16
    q, k, v = (
        (x.to(scales.dtype) * scale[:, : x.shape[1], None, None]).to(dtype)
        for x, scale in zip((q.transpose(1, 2), k, v), scales, strict=True)
    )
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def attention_inputs(queries, keys, device="cpu"):
    shapes = [(2, queries, 4, 128), (2, 2, keys, 128), (2, 2, keys, 128)]
    codes = [(torch.randn(shape) * 16).to(torch.float8_e4m3fn) for shape in shapes]
    return [x.to(device) for x in (*codes, (torch.rand(3, 2, 4) + 0.5) / 16)]


def declared_fp8(graph):
    def marked(node):
        is_attention = isinstance(node.op, ops.Attention)
        return replace(node, op=replace(node.op, fp8_probabilities=True)) if is_attention else node

    return replace(graph, nodes=tuple(map(marked, graph.nodes)))
