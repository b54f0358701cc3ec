"""One block of Mamba-2 2.7B as transformers writes it, in bfloat16 with random weights.

With one token it is a step of decoding, which reads and updates the states of `batch` sequences.
"""

import torch
from torch import Tensor, nn
from transformers import DynamicCache, Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Block

batch = 1
tokens = 2048
width = 2560
head_width = 64
state_size = 128
groups = 1
dtype = torch.bfloat16


class Model(nn.Module):
    def __init__(self, config: Mamba2Config) -> None:
        super().__init__()
        self.block = Mamba2Block(config, layer_idx=0)
        self.block.mixer.init_mamba2_weights()
        self.block.to(dtype)
        self.config, mixer = config, self.block.mixer
        if tokens == 1:
            self.register_buffer(
                "inputs", torch.randn(batch, mixer.conv_dim, config.conv_kernel, dtype=dtype)
            )
            self.register_buffer("states", torch.randn(batch, config.num_heads, head_width, state_size))

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x, self._cache() if tokens == 1 else None)

    def _cache(self) -> DynamicCache:
        """A cache that has seen a prompt, and whose tensors are the buffers."""
        cache = DynamicCache(config=self.config)
        layer = cache.layers[0]
        layer.conv_states[0], layer.recurrent_states[0] = self.inputs, self.states
        layer.has_previous_state[0] = True
        layer.is_conv_states_initialized[0] = layer.is_recurrent_states_initialized[0] = True
        return cache


def get_init_inputs() -> list[Mamba2Config]:
    config = Mamba2Config(
        hidden_size=width,
        num_heads=2 * width // head_width,
        head_dim=head_width,
        state_size=state_size,
        n_groups=groups,
        num_hidden_layers=1,
        residual_in_fp32=False,
    )
    return [config]


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch, tokens, width, dtype=dtype)]
