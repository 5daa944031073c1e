"""`torch.compile(backend="anychip")`, found by its entry point."""

import pytest
import torch
from helpers.harness import assert_same
from torch import nn, randn

from anychip import compiler


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    torch._dynamo.reset()
    made, real = [], compiler.compile
    monkeypatch.setattr(compiler, "compile", lambda *a, **k: (made.append(real(*a, **k)), made[-1])[1])
    return made


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="anychip", dynamic=dynamic, options={"fallback": False} | options)


@torch.no_grad()
def test_weights_are_followed_and_layers_share_a_build(builds):
    layers, x = [nn.Linear(8, 4) for _ in range(2)], randn(3, 8)
    call = compiled(lambda layer, x: layer(x))
    weight = layers[0].weight
    changes = [lambda: None, lambda: weight[1, 1].add_(1), lambda: weight.data.mul_(2), lambda: weight.normal_()]
    for change, count in zip(changes, (1, 1, 1, 2), strict=True):
        change()
        assert_same([call(layer, x) for layer in layers], [layer(x) for layer in layers])
        assert len(builds) == count
    assert len(builds[1].main.signature.inputs) == 2  # it changed too often to be a weight
