"""A card's memory stays flat over many calls, and attention needs little more than its tensors."""

import random
from functools import partial

import pytest
import torch
from cases import suites
from helpers import matrix
from helpers.device_memory import held

from anychip.core.tolerances import TOLERANCES

pytestmark = [pytest.mark.large, pytest.mark.backends("cuda")]
SLACK = 8e6  # bytes; the driver allocates in blocks of 2 MiB


def load(name, device, built):
    recipe = suites.recipes("large")[name]
    return matrix.load(recipe, built(f"memory.{name}", partial(matrix.build, recipe, "f16")), device)[1]


def test_calls_of_varying_shape(device, built):
    model, sizes, used = load("bert-base", device, built), random.Random(0), []
    ids = torch.randint(30000, (8, 128), device="cuda")
    first = model(input_ids=ids)["last_hidden_state"]
    for call in range(1, 10_001):
        part = ids[: sizes.randint(1, 8), : sizes.randint(1, 128)]
        model(input_ids=part.cpu().numpy() if call % 2 else part)
        used += [held(device)] if call % 2000 == 0 else []
    print("MB after each 2,000 calls:", [round(size / 1e6) for size in used])
    assert used[-1] <= used[0] + SLACK
    assert first.equal(model(input_ids=ids)["last_hidden_state"])


def test_attention_holds_no_scores(device, built):
    model = load("attention-dynamic", device, built)
    for tokens in (4096, 16384, 65536):
        q, k, v = torch.randn(3, 1, 16, tokens, 128, dtype=torch.half, device="cuda")
        before = held(device)  # with the kernels and the workspace of the last reference
        result = model(q, k, v)
        grown = held(device) - before
        print(f"{tokens} tokens: {grown / 1e6:.0f} MB, where the result has {result.nbytes / 1e6:.0f}")
        assert grown <= result.nbytes + SLACK
        expected = torch.nn.functional.scaled_dot_product_attention(q[:, :, -64:].float(), k.float(), v.float())
        assert (result[:, :, -64:] - expected).norm() <= TOLERANCES["f16"] * expected.norm()
        del result
