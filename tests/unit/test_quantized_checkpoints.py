"""Folders are written here bit by bit as each format's own packer does, and must be read back exactly."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from helpers.folders import edit
from safetensors.torch import save_file

import anychip
from anychip.models.huggingface import hub

GROUP = 16


def words(numbers, bits, order=None):
    """Along the last axis."""
    each = 32 // bits
    grouped = np.asarray(numbers, np.int64).reshape(*numbers.shape[:-1], -1, each) % 2**bits
    return torch.from_numpy(
        sum(grouped[..., n] << bits * place for place, n in enumerate(order or range(each))).astype(np.int32)
    )


def gptq(settings, codes, zeros, scales, owners):
    bits = settings["bits"]
    if "meta" in settings:
        stored = words(zeros.T, bits) - 0x11111111
    else:
        stored = words(zeros.T - int("checkpoint_format" not in settings), bits)
    return {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": owners.int()}


def awq(settings, codes, zeros, scales, owners):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}


def pack_quantized(settings, codes, zeros, scales, owners):
    parts = {"weight_packed": words(codes, 4), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    return parts | {"weight_zero_point": words(zeros.T, 4).T, "weight_g_idx": owners.int()}


def compressed(weights, inputs=None, **more):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}, **more}


GPTQ, AWQ = ({"quant_method": method, "bits": 4, "group_size": GROUP} for method in ("gptq", "awq"))
INT8, FP8 = ({"num_bits": 8, "type": kind, "strategy": "channel"} for kind in ("int", "float"))
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP, "symmetric": False}
VARIANTS = {
    "gptq": (GPTQ | {"desc_act": True}, gptq),
    "gptq from gptqmodel": (GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}, gptq),
    "gptq v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, gptq),
    "gptq in 8 bits": (GPTQ | {"bits": 8}, gptq),
    "awq": (AWQ | {"version": "gemm"}, awq),
    "pack-quantized": (compressed(INT4, format="pack-quantized", desc_act=True), pack_quantized),
    "int-quantized": (compressed(INT8, INT8, format="int-quantized"), torch.int8),
    "float-quantized": (compressed(FP8 | {"strategy": "tensor"}, FP8, format="float-quantized"), torch.float8_e4m3fn),
}


def quantized(settings, write, outputs, inputs):
    """A layer's tensors, and the weight that they stand for."""
    if isinstance(write, torch.dtype):
        codes, scales = (40 * torch.randn(outputs, inputs)).clamp(-127, 127).to(write), torch.rand(outputs, 1) / 200
        scales = scales if write == torch.int8 else scales[0]
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales
    levels, owners = 2 ** settings.get("bits", 4), torch.arange(inputs) // GROUP
    if settings.get("desc_act"):
        owners = owners[torch.randperm(inputs, generator=torch.Generator().manual_seed(1))]
    codes, zeros = (torch.randint(levels, (outputs, n)) for n in (inputs, inputs // GROUP))
    scales = (torch.rand(zeros.shape) / levels).half()
    return write(settings, codes, zeros, scales, owners), (codes - zeros[:, owners]) * scales[:, owners].float()


def saved(folder, model, settings, write):
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | hf.Conv1D) and name != "lm_head":
            weight = layer.weight.data.T if isinstance(layer, hf.Conv1D) else layer.weight.data
            parts, weight[:] = quantized(settings, write, *weight.shape)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": settings, "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=40, **sizes)).eval()


def gpt2():
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=40, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    )


@pytest.mark.parametrize(("variant", "build"), [*((name, llama) for name in VARIANTS), ("gptq", gpt2)])
def test_every_weight_is_read_exactly(tmp_path, variant, build):
    model = build()
    loaded = hub.load(saved(tmp_path, model, *VARIANTS[variant]), remote_code=False)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert {codes.packing.rounds for codes in loaded.packed_in_checkpoint.values()} == {
        variant in ("int-quantized", "float-quantized")
    }


def test_scales_under_compression_config_are_read(tmp_path):
    settings, write = VARIANTS["float-quantized"]
    saved(tmp_path, model := llama(), settings, write)
    edit(tmp_path / "config.json", quantization_config=..., compression_config=settings)
    torch.testing.assert_close(hub.load(str(tmp_path), False).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (GPTQ | {"bits": 3}, "GPTQ in 3 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"group_size": 8}, "do not fit"),
        (AWQ | {"version": "gemv"}, "gemv"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (compressed(FP8 | {"strategy": "block"}), "fp8 by block"),
        (compressed(INT4, INT8), "int4 weights by group and int8 inputs"),
        (compressed(INT4, format="nvfp4-pack-quantized"), "nvfp4"),
    ],
)
def test_another_variant_is_named_and_refused(tmp_path, settings, words):
    saved(tmp_path, llama(), GPTQ, gptq)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(anychip.CompileError, match=words):
        anychip.compile(tmp_path)
