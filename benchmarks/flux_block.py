"""One double-stream block of FLUX.1 on a 1024-pixel image and its prompt, in bfloat16 with random weights."""

import torch
from diffusers.models.transformers.transformer_flux import FluxTransformerBlock
from torch import Tensor

image_tokens = 4096
text_tokens = 512
heads = 24
head_width = 128
dtype = torch.bfloat16


class Model(FluxTransformerBlock):
    def __init__(self, heads: int, head_width: int) -> None:
        super().__init__(heads * head_width, heads, head_width)
        self.to(dtype)


def get_init_inputs() -> list[int]:
    return [heads, head_width]


def get_inputs() -> dict[str, Tensor | tuple[Tensor, Tensor]]:
    width = heads * head_width
    frequencies = 10_000.0 ** -(torch.arange(0, head_width, 2) / head_width)
    angles = torch.outer(torch.arange(text_tokens + image_tokens), frequencies).repeat_interleave(2, 1)
    return {
        "hidden_states": torch.randn(1, image_tokens, width, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, text_tokens, width, dtype=dtype),
        "temb": torch.randn(1, width, dtype=dtype),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }
