"""A quantized layer runs, and takes another checkpoint."""

import numpy as np
import pytest
import torch
from cases.quantized import decibels
from helpers.harness import CPU
from torch import nn, randn

import anychip
from anychip import Quantization
from anychip.runtime.weight_store import WeightStore
from anychip.weights.packing import Packing, nearest


def test_rounding_to_nearest_is_replayed_on_another_checkpoint():
    with torch.device("meta"):
        empty = nn.Linear(70, 20)
    artifact = anychip.compile(empty, randn(3, 70), targets=CPU, dtype="bf16", quantize=Quantization("int4", 24))
    tuned, x = nn.Linear(70, 20), randn(3, 70).bfloat16()
    rounded = nearest(tuned.weight.detach().numpy(), Packing("int4", 24, "bf16", zeros=True))
    assert np.array_equal(
        WeightStore(artifact, tuned.state_dict()).get(artifact.main, "weight:codes"), rounded.parts["codes"]
    )
    expected = x.float() @ torch.from_numpy(rounded.values((20, 70))).T + tuned.bias.detach()
    assert decibels(anychip.load(artifact, weights=tuned.state_dict())(x), expected) > 48
    tuned.weight.data[3, 3] = torch.nan
    with pytest.raises(anychip.WeightsError, match="weight has NaN"):
        anychip.load(artifact, weights=tuned.state_dict())
