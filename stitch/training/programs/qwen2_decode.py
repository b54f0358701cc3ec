"""A block of Qwen2.5-1.5B on one new token a sequence."""

import qwen2
from decoding import DecodingBlock, dynamic_batch, token_and_cache
from torch import Tensor
from transformers import Qwen2Config, Qwen2Model

family = "qwen2"

get_init_inputs, get_dynamic_shapes = qwen2.get_init_inputs, dynamic_batch


class Model(DecodingBlock):
    def __init__(self, config: Qwen2Config) -> None:
        super().__init__(Qwen2Model(config).layers[0])


def get_inputs() -> list[Tensor]:
    return token_and_cache(*get_init_inputs())
