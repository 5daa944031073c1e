"""The `forward` of recent language models, at batches and lengths other than the example's."""

import copy

import pytest
import torch
from cases.hybrid_models import build
from cases.language_models import greedy
from helpers.harness import CPU, assert_same

import anychip


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2", "gemma4", "gpt-oss", "dynamic rope", "longrope"])
def test_forward(name):
    model = build(name)
    artifact = anychip.compile(model, targets=CPU, generate=False)
    assert not any(module.notes for module in artifact.main.modules) and not artifact.state
    compiled = anychip.load(artifact)
    for shape in (3, 150), (1, 1), (2, 32), (1, 33), (2, 7):
        ids = torch.randint(300, shape)
        mask = torch.ones_like(ids)
        mask[1:, :3] = 0
        with torch.no_grad():  # a call may leave longer frequencies behind, so each is a fresh model's
            expected = copy.deepcopy(model)(input_ids=ids, attention_mask=mask).logits
        assert_same(compiled(input_ids=ids, attention_mask=mask)["logits"][mask == 1], expected[mask == 1])


def test_dynamic_rope_starts_afresh_and_generates_up_to_its_original_length():
    fresh, used, ids = build("dynamic rope"), build("dynamic rope"), torch.randint(300, (1, 40))
    used(torch.randint(300, (1, 100)))
    artifact = anychip.compile(used, targets=CPU)
    with anychip.LLM(artifact) as llm:
        (answer,) = llm.generate([prompt := ids[0, :20].tolist()], max_tokens=8, temperature=0)
    assert answer.token_ids == greedy(fresh, prompt, 8)
    assert_same(anychip.load(artifact)(input_ids=ids)["logits"], fresh(ids).logits.detach())
