"""The `forward` of recent language models, at batches and lengths other than the example's."""

import copy

import pytest
import torch
from cases.hybrid_models import CONFIGS, build
from helpers.harness import CPU, assert_same

import anychip


@pytest.mark.parametrize("name", CONFIGS)
def test_forward(name):
    model = build(name)
    artifact = anychip.compile(model, targets=CPU, generate=False)
    assert not any(module.notes for module in artifact.main.modules)
    compiled = anychip.load(artifact)
    for shape in (3, 150), (1, 1), (2, 32), (1, 33), (2, 7):
        ids = torch.randint(300, shape)
        mask = torch.ones_like(ids)
        mask[1:, :3] = 0
        with torch.no_grad():  # a call may leave longer frequencies behind, so each is a fresh model's
            expected = copy.deepcopy(model)(input_ids=ids, attention_mask=mask).logits
        assert_same(compiled(input_ids=ids, attention_mask=mask)["logits"][mask == 1], expected[mask == 1])
