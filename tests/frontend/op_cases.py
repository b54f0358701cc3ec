"""Uses of ops, by family. A family is one model, since a capture costs far more than an op does."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.frontend.helpers import Function

sdpa = F.scaled_dot_product_attention


def elementwise(self, x, whole, flags):
    positive, other = x.abs() + 0.5, x.flip(0)
    smooth = "neg sign exp expm1 sin cos atan sinh tanh erf erfc floor ceil round trunc sigmoid signbit"
    activations = "relu silu gelu mish elu selu softplus hardswish hardsigmoid leaky_relu logsigmoid softsign"
    return {
        **{name: getattr(torch, name)(x) for name in smooth.split()},
        **{name: getattr(F, name)(x) for name in activations.split()},
        **{name: getattr(torch, name)(positive) for name in ["log", "log1p", "sqrt", "rsqrt", "reciprocal"]},
        **{f"power {p}": positive**p for p in (0, 2, 3, 0.5, -1, 1.7)},
        "gelu_tanh": F.gelu(x, approximate="tanh"),
        "alpha": torch.sub(x, other, alpha=3),
        "reflected": (1 - x, 2 / positive, 2**x),
        "clamps": (x.clamp(-0.5, 0.25), x.clamp(min=other), F.hardtanh(x), torch.fmin(x, other)),
        "remainders": (x % 0.75, torch.fmod(x, 0.75), whole % -3, torch.fmod(whole, 3)),
        "divisions": (whole // 3, torch.div(whole, 3, rounding_mode="trunc"), whole / 2),
        "promotion": (
            whole + x,
            whole * 0.5,
            flags + flags,
            flags * 2,
            whole.to(torch.uint8) + 250,
            whole > 0.5,
        ),
        "bits": (whole & 5, whole ^ 3, ~whole, whole << 2, whole >> 1, ~flags, flags.logical_xor(x)),
        "choices": (torch.where(flags, x, 2.0), x.masked_fill(flags, -math.inf), torch.lerp(x, other, 0.25)),
        "casts": (x.long(), x.bool(), flags.to(x.dtype), x.double()),
        "item": x * whole[0, 0, 0, 0].item(),
    }


def movement(self, x, whole, flags):
    assigned = x.clone()
    assigned[:, 1:, ::2] = 7
    assigned[0, :, -1] = x[1, :, 0]
    assigned.diagonal(1, 2, 3).mul_(2)
    assigned[flags] = -1
    return {
        "reshapes": (x.transpose(1, 3).reshape(6, -1), x[:, None].squeeze(), x.flatten(1).T),
        "slices": (x[:, -2:, 1:99:2], x[1, ..., -1], x.split([1, 2], 1), x.chunk(2, 3), x[:, :0]),
        "joins": (
            torch.cat([x, x[:, :0], whole], 1),
            torch.cat([x.new_empty(0), x]),
            torch.stack([x, x * 2], 2),
        ),
        "orders": (
            x.flip(1, 3),
            x.roll((1, -2), (2, 3)),
            x.roll(4),
            x.repeat(2, 1, 2, 1),
            x.repeat_interleave(2, 2),
        ),
        "pads": [F.pad(x, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular")],
        "crop and fill": F.pad(x, (-1, 2), value=1.5),
        "windows": (
            x.unfold(3, 3, 2),
            F.unfold(x, (2, 3), padding=1, stride=2),
            x.as_strided((4, 3), (7, 2), 1),
        ),
        "folds": [
            F.fold(F.unfold(x, **settings).sin(), x.shape[2:], **settings)
            for settings in (
                {"kernel_size": 2, "stride": 2},
                {"kernel_size": (2, 3), "stride": (3, 2), "padding": 1},
                {"kernel_size": 2, "dilation": (2, 3), "stride": (1, 2), "padding": (0, 2)},
            )
        ],
        "triangles": (
            x.triu(1),
            x.tril(-1),
            torch.diag_embed(x[0, 0]),
            F.pixel_shuffle(x[:, :2].reshape(1, 4, 5, 7), 2),
        ),
        "factories": (
            torch.arange(2, 11, 3),
            torch.arange(0, 1, 0.3),
            torch.linspace(-1, 1, 5),
            torch.eye(3),
        ),
        "assigned": assigned,
    }


def reductions(self, x, whole, flags):
    return {
        "sums": (x.sum(), x.sum((0, 2)), x.mean(-1, keepdim=True), flags.sum(1), x.prod(1), x.logsumexp(2)),
        "extremes": (x.amax((1, 3)), tuple(x.min(2)), x.argmax(), whole.argmin(1), flags.any(0), flags.all()),
        "spreads": (x.var(3), x.std((0, 1), correction=0), torch.var_mean(x), x.norm(dim=1), x.norm(1)),
        "scans": (x.cumsum(3), x.cumprod(1), x.logcumsumexp(2), tuple(whole.cummax(3)), flags.cumsum(0)),
        "softmaxes": (x.softmax(1), x.log_softmax(-1), F.softmin(x, 0), F.normalize(x)),
        "ranks": (tuple(whole.sort(stable=True, descending=True)), x.topk(2, 2).values, x.topk(1).values),
        "middles": (x.median(), x.median(3).values, x.kthvalue(2, 1).values, whole.mode(3).values),
        "bins": (torch.histc(x.float(), 5, -1, 1), torch.bucketize(x, x.new_tensor([-1.0, 0.0, 0.5]))),
        "losses": (
            F.cross_entropy(x.float(), whole[:, 0] % 3, ignore_index=1, label_smoothing=0.1),
            F.smooth_l1_loss(x, x.flip(0)),
            F.binary_cross_entropy_with_logits(x, flags.to(x)),
        ),
    }


def indexing(self, x, whole, flags):
    rows, columns = whole[0, 0, :2, :1] % 3 - 1, whole[0, 1, 0] % 7
    distinct = torch.tensor([4, 0, 2], device=x.device)
    return {
        "advanced": (
            x[:, rows],
            x[:, rows, :, columns],
            x[:, :, rows, columns],
            x[1, :, whole[0, 0, 0, 0] % 5],
        ),
        "lookups": (
            F.embedding(columns, x[0, 0].T),
            x.index_select(3, columns),
            x.gather(2, whole[:, :2] % 5),
        ),
        "bags": [
            F.embedding_bag(columns, x[0, 0].T, whole.new_tensor([0, 2, 2]), mode=m) for m in ("mean", "max")
        ],
        "writes": (
            x.index_copy(2, distinct, x[:, :, :3] * 2),
            x.index_fill(2, distinct, 3),
            x.mT.index_fill(3, distinct, 3),
            x.masked_scatter(flags, x),
        ),
        "adds": (
            x.index_add(3, columns, x),
            x.scatter_add(2, whole % 5, x),
            F.one_hot(columns, 7),
            x[0, 0].repeat_interleave(whole.new_tensor([1, 0, 3, 2, 1]), 0, output_size=7),
        ),
        "combines": [
            x.scatter_reduce(3, whole % 4, x, how, include_self=False) for how in ("amax", "mean", "prod")
        ],
    }


def layers(self, x, whole, flags):
    volume, line = x[:, None], x[0]
    return {
        "norms": [layer(x) for layer in self.norms],
        "convolutions": [
            layer(part) for layer, part in zip(self.convolutions, (line, x, x, x, volume), strict=True)
        ],
        "max pools": (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.max_pool1d(line, 2, dilation=2),
        ),
        "mean pools": (
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool2d(x, 2, 2, 1, True),
            F.avg_pool3d(volume.float(), 2),
        ),
        "adaptive": (
            F.adaptive_avg_pool2d(x, (3, 4)),
            F.adaptive_max_pool2d(x, (2, 7), True),
            F.adaptive_avg_pool2d(x, 1),
        ),
        "nearest": [F.interpolate(x, (11, 4), mode=mode) for mode in ("nearest", "nearest-exact")],
        "smooth": [F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("bilinear", "bicubic")],
        "sampled": F.grid_sample(x.float(), x[..., :2].float(), align_corners=False),
    }


def products(self, x, whole, flags):
    matrix, keys = x[0, 0], x.flip(2)
    return {
        "matmuls": (
            x @ matrix.T,
            matrix @ x.mT,
            x @ matrix[0],
            matrix[0] @ x.mT,
            x[:1] @ x[:, :1].mT,
            whole @ whole.mT,
        ),
        "with addends": (
            torch.addmm(matrix[:, :5], matrix, matrix.T, beta=0.5, alpha=2),
            F.linear(x, matrix, matrix[:, 0]),
        ),
        "einsum": (
            torch.einsum("bchw,hw->cb", x, matrix),
            torch.einsum("ii->i", matrix[:, :5]),
            matrix[0].outer(matrix[1]),
        ),
        "attention": (
            sdpa(x, keys, x),
            sdpa(x[0], keys[0], x[1], is_causal=True),
            sdpa(matrix, matrix, matrix, scale=0.5),
        ),
        "masks": (
            sdpa(x, keys, x, flags[0, 0, :, :5]),
            sdpa(x, keys[:, :1], x[:, :1], x[:, :1, :, :5], enable_gqa=True),
        ),
        "encoder": self.encoder(
            x[0, ..., :6], src_key_padding_mask=torch.arange(5, device=x.device).expand(3, 5) > 2
        ),
        "cells": (self.lstm(matrix), self.gru(matrix)),
        "distances": (torch.cdist(matrix.float(), keys[0, 0].float(), 1), F.cosine_similarity(x, keys)),
    }


def _members(family):
    if family is layers:
        norms = [nn.BatchNorm2d(3), nn.BatchNorm2d(3).eval(), nn.InstanceNorm2d(3), nn.GroupNorm(1, 3)]
        convolutions = [nn.Conv1d(5, 4, 3, 2), nn.Conv2d(3, 6, (2, 3), padding=1, dilation=2, groups=3)]
        convolutions += [
            nn.Conv2d(3, 2, 3, padding="same"),
            nn.ConvTranspose2d(3, 2, 3, 2, 1, 1),
            nn.Conv3d(1, 2, 2),
        ]
        return {
            "norms": nn.ModuleList([*norms, nn.LayerNorm([5, 7]), nn.RMSNorm(7)]),
            "convolutions": nn.ModuleList(convolutions),
        }
    if family is products:
        encoder = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval()
        return {"encoder": encoder, "lstm": nn.LSTMCell(7, 3), "gru": nn.GRUCell(7, 3)}
    return {}


FAMILIES = [elementwise, movement, reductions, indexing, layers, products]


def model_and_inputs(family, dtype):
    torch.manual_seed(0)
    model = Function(family, **_members(family))
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.detach().uniform_(0.1, 0.6)
    shape = (2, 3, 5, 7)
    return model.to(dtype), (
        torch.randn(shape).to(dtype),
        torch.randint(-9, 10, shape),
        torch.rand(shape) > 0.5,
    )
