"""A block of Qwen2.5-1.5B on one new token a sequence."""

from decoding import DecodingBlock, dynamic_batch, inputs_for
from qwen2 import get_init_inputs

family = "qwen2"
also_quantized = "int4"

Model = DecodingBlock
get_inputs, get_dynamic_shapes = inputs_for(*get_init_inputs()), dynamic_batch
