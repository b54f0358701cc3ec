"""A block of Qwen2.5-1.5B on one new token a sequence, with int4 weights."""

import qwen2_decode as wide

family = "qwen2"
quantize = "int4"

Model = wide.Model
get_init_inputs, get_inputs, get_dynamic_shapes = (
    wide.get_init_inputs,
    wide.get_inputs,
    wide.get_dynamic_shapes,
)
