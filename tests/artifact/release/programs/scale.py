"""One pointwise step."""

import torch


class Model(torch.nn.Module):
    def forward(self, x, y):
        return torch.tanh(x * 1.1) + y


def get_inputs():
    return [torch.randn(8, 64), torch.randn(8, 64)]
