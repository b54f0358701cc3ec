"""A block of Llama-3.2-1B on one new token a sequence."""

from decoding import DecodingBlock, dynamic_batch, inputs_for
from llama import get_init_inputs

family = "llama"
also_quantized = "int4"

Model = DecodingBlock
get_inputs, get_dynamic_shapes = inputs_for(*get_init_inputs()), dynamic_batch
