"""Each family generates transformers' greedy tokens, and a model of 8 billion weights has PyTorch's probabilities."""

from functools import partial

import pytest
import torch
from cases import encoder_decoders, experts, hybrid_models, language_models, llama, vision_models
from helpers.harness import assert_same

import anychip

HYBRIDS = ("qwen3.5", "gemma4", "gpt-oss", "lfm2", "deepseek-v3")


@pytest.mark.parametrize("name", language_models.CONFIGS)
def test_family(name, device, built):
    model = language_models.build(name)
    # If another PyTorch seeds other weights, `LLM` checks the device against the CPU's code.
    path = built(f"generation.{name}", lambda targets: anychip.compile(model, targets=["cpu:x86-64-v3", *targets]))
    with anychip.LLM(path, device, model.state_dict(), max_model_len=64) as llm:
        assert llm.status != "unchecked"  # that check covers random sampling
    language_models.assert_family(model, path, device, weights=model.state_dict())


@pytest.mark.parametrize("name", vision_models.FAMILIES)
@pytest.mark.patience(2)
def test_images(name, device, built, tmp_path):
    family = vision_models.Family(name)
    folder = family.save(tmp_path)
    path = built(f"images.{name}", lambda targets: anychip.compile(folder, targets=targets, strict=True))
    vision_models.assert_family(family, path, device, weights=folder)


@pytest.mark.parametrize("name", [name for name in experts.CONFIGS if name != "deepseek_v3"])
def test_a_mixture_of_experts(name, device, built):
    model = experts.build(name)
    path = built(f"experts.{name}", lambda targets: anychip.compile(model, targets=["cpu:x86-64-v3", *targets]))
    ids = torch.randint(300, (3, 70))
    assert_same(anychip.load(path, device, model.state_dict())(ids)["logits"], model(ids).logits)
    language_models.assert_family(model, path, device, weights=model.state_dict())


@pytest.mark.parametrize("name", [*HYBRIDS, *encoder_decoders.CONFIGS])
@pytest.mark.patience(2)
def test_other_caches(name, device, built):
    cases = hybrid_models if name in HYBRIDS else encoder_decoders
    model, judge = cases.build(name), language_models if name in HYBRIDS else encoder_decoders
    path = built(f"generation.{name}", lambda targets: anychip.compile(model, targets=targets, strict=True))
    judge.assert_family(model, path, device, weights=model.state_dict())


@pytest.mark.large
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("name", llama.SCHEMES)
def test_llama_8b(name, device, built):
    with llama.load(built(f"llama-8b.{name}", partial(llama.build, name)), device, 1 << 30) as llm:
        answer = llama.probe(llm)
    assert llama.gap(name, *answer) < llama.MAX_GAP
