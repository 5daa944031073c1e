"""Chains of the patterns that our passes match, and of near misses, agree with PyTorch with the passes on and off."""

from math import inf
from unittest import mock

import torch
import torch.nn.functional as F
from helpers.harness import Lambda, assert_agrees, dynamic
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from anychip.compiler import stages
from anychip.lowering import pipeline

WIDTH = 8


def _attend(x, p, change=lambda scores: scores, axis=-1):
    q, k, v = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in p)
    return (change(q @ k.mT).softmax(axis) @ v).transpose(1, 2).flatten(2)


def _above(scores, offset):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(offset)


def _rms(x, p, power=2, axis=-1):
    return p[0].bias * (x * (x.pow(power).mean(axis, keepdim=True) + 1e-3).rsqrt())


# Each takes and gives [batch, length, WIDTH], and may use the three linear layers `p`.
BLOCKS = {
    "linear, activation, residual": lambda x, p: F.gelu(p[0](x)) + x,
    "residual before the activation": lambda x, p: (p[0](x) + x).relu(),
    "scaled residual": lambda x, p: torch.add(x, p[1](x), alpha=0.5),
    "linear read twice": lambda x, p: (y := p[0](x)).tanh() + y,
    "two activations": lambda x, p: F.silu(p[2](x).relu() - 1),
    "matrix and late bias": lambda x, p: x @ p[0].weight + p[1].bias,
    "gated": lambda x, p: p[2](F.silu(p[0](x)) * p[1](x)),
    "layer norm": lambda x, p: F.layer_norm(x, [WIDTH], p[0].bias, p[1].bias, 1e-2),
    "rms norm": _rms,
    "rms of another power": lambda x, p: _rms(x, p, power=4),
    "rms of another axis": lambda x, p: _rms(x, p, axis=1),
    "attention": lambda x, p: _attend(x, p, lambda s: s / 2),
    "softmax over the queries": lambda x, p: _attend(x, p, axis=-2),
    "causal": lambda x, p: _attend(x, p, lambda s: s.masked_fill(_above(s, 1), -inf)),
    "one past causal": lambda x, p: _attend(x, p, lambda s: s.masked_fill(_above(s, 2), -inf)),
    "first row all hidden": lambda x, p: _attend(x, p, lambda s: s.masked_fill(_above(s, 0), -1e9)),
    "mild fill": lambda x, p: _attend(x, p, lambda s: s.masked_fill(_above(s, 1), -2.0)),
    "scaled after a bias": lambda x, p: _attend(x, p, lambda s: (s + x[:, None, None, :, 0]) * 0.3),
    "sdpa": lambda x, p: F.scaled_dot_product_attention(*(layer(x) for layer in p), is_causal=True),
    "einsum": lambda x, p: torch.einsum("bqk,bkd->bqd", torch.einsum("bqd,bkd->bqk", p[0](x), x).softmax(-1), x),
    "views": lambda x, p: torch.cat(x.mT.contiguous().mT.chunk(2, -1)[::-1], -1),
}


@settings(max_examples=3, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
@given(st.lists(st.sampled_from(list(BLOCKS)), min_size=4, max_size=4, unique=True), st.booleans())
def test_the_passes_change_no_result(names, is_dynamic):
    def chain(x, layers):
        for name, its_layers in zip(names, layers, strict=True):
            x = BLOCKS[name](x, its_layers) + x.flip(-1)  # keeps the rows apart, where attention would average them
        return x

    torch.manual_seed(0)
    layers = nn.ModuleList(nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)) for _ in names)
    shapes, others = (dynamic((0, 1)), [(torch.randn(1, 19, WIDTH),)]) if is_dynamic else (None, [])
    fused = []
    for passes in (pipeline.SHARED, pipeline.PLAIN):
        with mock.patch.object(stages, "SHARED", passes):
            artifact = assert_agrees(Lambda(chain, layers=layers), (torch.randn(2, 5, WIDTH),), None, shapes, others)
        fused.append("anychip.linear" in artifact.program(artifact.main).mlir)
    assert fused == [True, False]
