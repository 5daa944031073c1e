"""Small models for quantization, with sizes that leave tails."""

import torch
from helpers.harness import DYNAMIC
from torch import nn
from torch.nn import functional

FLOORS = {"int8": 40, "w8a8": 36, "fp8": 24, "int4": 18}  # decibels


class Layers(nn.Module):
    """Each result comes from one quantized layer, so that no rounding feeds another."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 42), nn.Linear(42, 50, bias=False)
        self.head.weight = self.table.weight
        self.odd, self.gate, self.up = nn.Linear(601, 83), nn.Linear(600, 48), nn.Linear(600, 48)
        self.conv1d, self.shift = nn.Parameter(torch.randn(42, 64)), nn.Parameter(torch.randn(64))
        self.odd.weight.data[5], self.odd.weight.data[:, 7] = 0, 0

    def forward(self, ids, x):
        inner, short = x[:, 1:], x[:, :42]
        return {
            "rows": self.table(ids),
            "tied": self.head(short),
            "odd": functional.gelu(self.odd(x)) + x[:, :83],
            "gated": functional.silu(self.gate(inner)) * self.up(inner),
            "conv1d": torch.addmm(self.shift, short, self.conv1d),
        }

    @staticmethod
    def inputs(rows):
        return torch.randint(50, (rows,)), torch.randn(rows, 601) * torch.rand(rows, 1)

    shapes = ({0: DYNAMIC}, {0: DYNAMIC})


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.point, self.norm = nn.Conv2d(68, 32, 1, bias=False), nn.BatchNorm2d(32).eval()
        self.window, self.depthwise = nn.Conv2d(68, 21, 3, 2, 1), nn.Conv2d(68, 68, 3, groups=68)
        self.colours = nn.Conv2d(3, 20, 5, 2, 2)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        dense = {"point": self.norm(self.point(x)).relu(), "window": self.window(x), "colours": self.colours(x[:, :3])}
        return dense | {"depthwise": self.depthwise(x)}

    @staticmethod
    def inputs(images):
        return (torch.randn(images, 68, 18, 17) * torch.rand(images, 1, 1, 1),)

    shapes = ({0: DYNAMIC},)


def decibels(actual, expected):
    return float(20 * torch.log10(expected.double().norm() / (actual.double() - expected.double()).norm()))
