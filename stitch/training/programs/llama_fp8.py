"""A block of Llama-3.2-1B with FP8 weights and activations."""

import llama as wide

family = "llama"
quantize = "fp8"

Model = wide.Model
get_init_inputs, get_inputs, get_dynamic_shapes = (
    wide.get_init_inputs,
    wide.get_inputs,
    wide.get_dynamic_shapes,
)
