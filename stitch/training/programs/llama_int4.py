"""A block of Llama-3.2-1B on one new token a sequence, with int4 weights."""

import llama_decode as wide

family = "llama"
quantize = "int4"

Model = wide.Model
get_init_inputs, get_inputs, get_dynamic_shapes = (
    wide.get_init_inputs,
    wide.get_inputs,
    wide.get_dynamic_shapes,
)
