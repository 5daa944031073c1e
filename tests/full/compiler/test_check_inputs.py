"""The check's own inputs and weights neither fail a sound model nor leave its code unchecked."""

import numpy as np
import torch
from helpers.harness import CPU, Lambda, assert_agrees, assert_same
from torch import nn

import anychip
from anychip.frontend.reference.synthetic import InputGenerator


def test_the_bits_of_a_16_bit_model_are_not_widened():
    assert_agrees(Lambda(lambda x: x.view(torch.int16) & 255), (torch.randn(3, 8).bfloat16(),))


def test_ops_are_isolated_where_seeded_weights_give_only_nan():
    variance = nn.Parameter(torch.rand(1, 16) + 1)
    module = Lambda(lambda x, layer, variance: layer(x / variance.sqrt()), layer=nn.Linear(16, 8), variance=variance)
    assert "forward-ops" in anychip.compile(module, (torch.randn(3, 16),), targets=CPU, strict=True).entries


def test_made_up_indices_are_distinct_where_the_examples_are():
    make, random = InputGenerator("pairs", np.array([[0, 7], [5, 2]])), np.random.default_rng(0)
    pairs = make((1000, 2), random, 0)
    assert (pairs[:, 0] != pairs[:, 1]).all() and set(pairs[:, 0]) == set(range(8))
    assert sorted(make((1, 20), random, 0)[0]) == list(range(20))


def test_labels_to_ignore_do_not_keep_a_model_from_its_check():
    def loss(device):
        scale = nn.Parameter(torch.linspace(1, 2, 8, device=device))
        return Lambda(lambda x, labels, scale: nn.functional.cross_entropy(x * scale, labels), scale=scale)

    example = torch.randn(6, 8), torch.tensor([1, -100, 7, 0, 3, 3])
    artifact = anychip.compile(loss("meta"), example, targets=CPU, strict=True)
    model = anychip.load(artifact, weights=loss("cpu").state_dict())
    assert_same(model(*example), loss("cpu")(*example).detach())
