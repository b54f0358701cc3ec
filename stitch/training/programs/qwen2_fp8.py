"""A block of Qwen2.5-1.5B with FP8 weights and activations."""

import qwen2 as wide

family = "qwen2"
quantize = "fp8"

Model = wide.Model
get_init_inputs, get_inputs, get_dynamic_shapes = (
    wide.get_init_inputs,
    wide.get_inputs,
    wide.get_dynamic_shapes,
)
