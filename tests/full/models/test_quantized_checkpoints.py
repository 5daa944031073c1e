"""Checkpoints that are already quantized compile, and keep their codes."""

import pytest
import torch
from helpers.folders import add_tensors, edit
from helpers.harness import CPU, assert_same
from unit.test_quantized_checkpoints import INT4, VARIANTS, compressed, gpt2, llama, saved, words

import anychip
from anychip.models.huggingface import hub


def test_the_codes_reach_the_kernels_unchanged(tmp_path):
    model, ids = llama(), torch.randint(40, (2, 9))
    artifact = anychip.compile(saved(tmp_path, model, *VARIANTS["gptq"]), targets=CPU)
    assert artifact.step().modules[0].checked_on
    assert sum("int4 weights" in site.detail for site in artifact.main.module(CPU).sites) == 4  # Q, K and V are joined
    assert_same(anychip.load(artifact)(ids)["logits"], model(ids).logits.detach())
    with pytest.raises(anychip.WeightsError, match="quantized checkpoint"):
        anychip.load(artifact, weights=model.state_dict())


def test_int4_with_one_scale_for_each_row(tmp_path):
    def by_channel(settings, codes, zeros, scales, owners):
        return {
            "weight_packed": words(codes, 4),
            "weight_scale": scales[:, :1],
            "weight_shape": torch.tensor(codes.shape),
        }

    folder = saved(tmp_path, llama(), compressed(INT4 | {"strategy": "channel", "group_size": None}), by_channel)
    model, ids = anychip.load(anychip.compile(folder, targets=CPU, generate=False, strict=True)), torch.tensor([[7]])
    assert_same(model(ids)["logits"], hub.load(folder, False)(ids).logits.detach())


def test_awq_divides_an_activation_by_its_scales_and_keeps_the_end_tokens(tmp_path):
    model, ids, scales = gpt2().eval(), torch.randint(40, (2, 9)), torch.linspace(0.3, 3, 128)
    saved(tmp_path, model, *VARIANTS["awq"])
    add_tensors(tmp_path, {"transformer.h.0.mlp.act.scales": scales})
    edit(tmp_path / "generation_config.json", eos_token_id=[0, 9])
    model.transformer.h[0].mlp.c_proj.weight.data /= scales[:, None]
    artifact = anychip.compile(tmp_path, targets=CPU)
    assert_same(anychip.load(artifact)(ids)["logits"], model(ids).logits.detach())
    assert anychip.LLM(artifact).generate([5, 6], logit_bias={9: 100})[0].token_ids == [9]
