"""Two ops that the front end cannot lower, one of them on a transposed view."""

import torch


class Model(torch.nn.Module):
    def forward(self, x, y):
        bessel = torch.special.bessel_j0(x.t())
        return torch.nextafter(bessel, y)


def get_inputs():
    return [torch.randn(6, 32), torch.randn(32, 6)]


def get_dynamic_shapes():
    rows = torch.export.Dim("rows", min=1, max=40)
    return {"x": {0: rows}, "y": {1: rows}}
