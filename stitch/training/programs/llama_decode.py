"""A block of Llama-3.2-1B on one new token a sequence."""

import llama
from decoding import DecodingBlock, dynamic_batch, token_and_cache
from torch import Tensor
from transformers import LlamaConfig, LlamaModel

family = "llama"

get_init_inputs, get_dynamic_shapes = llama.get_init_inputs, dynamic_batch


class Model(DecodingBlock):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(LlamaModel(config).layers[0])


def get_inputs() -> list[Tensor]:
    return token_and_cache(*get_init_inputs())
