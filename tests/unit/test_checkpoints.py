"""Loading a folder: each tensor that matters is used or refused, and the class is that of the task."""

import pytest
import torch
import transformers as hf
from helpers.folders import add_pooling, add_tensors, edit, saved
from safetensors.torch import load_file

from anychip import CompileError, models
from anychip.checkpoints import configs
from anychip.models.huggingface import hub, tasks
from anychip.models.huggingface.repository import locate

LAYER = "model.layers.0.self_attn"


def load(folder, task=None):
    return hub.load(str(folder), False, task=task)


@pytest.mark.parametrize(
    ("kind", "has", "says", "task", "words"),
    [
        (hf.LlamaForCausalLM, {"num_hidden_layers": 2}, {"num_hidden_layers": 1}, None, r"layers\.1\."),
        (hf.LlamaForCausalLM, {"attention_bias": True}, {"attention_bias": False}, None, r"k_proj\.bias"),
        (hf.Qwen3ForCausalLM, {}, {"model_type": "llama", "architectures": ...}, None, "k_norm"),
        (hf.LlamaForCausalLM, {}, {"intermediate_size": 64}, None, r"down_proj.weight has shape \[32, 48\]"),
        (hf.BertForMaskedLM, {"num_hidden_layers": 2}, {"num_hidden_layers": 1}, "feature-extraction", r"layer\.1\."),
        (
            hf.BertModel,
            {"num_hidden_layers": 2},
            {"num_hidden_layers": 1, "architectures": ["BertForMaskedLM"]},
            "feature-extraction",
            r"layer\.1\.",
        ),
    ],
)
def test_tensors_that_the_config_leaves_out_are_refused(tmp_path, kind, has, says, task, words):
    saved(tmp_path, kind, **has)
    edit(tmp_path / "config.json", **says)
    with pytest.raises(CompileError, match=words):
        load(tmp_path, task)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"{LAYER}.q_proj.weight_scale", "quantization that is not applied"),
        ("model.layers.0.mlp.act_fn.scales", "quantization that is not applied"),
        (f"{LAYER}.q_proj.lora_A.weight", "merge_and_unload"),
        (f"{LAYER}._extra_state", "_extra_state"),
        ("lm_head.bias", r"lm_head\.bias"),
    ],
)
def test_a_stray_tensor_is_refused(tmp_path, name, words):
    saved(tmp_path)
    add_tensors(tmp_path, {name: torch.ones(4)})
    with pytest.raises(CompileError, match=words):
        load(tmp_path)


@pytest.mark.parametrize(("file", "words"), [("adapter_config.json", "adapter"), ("hf_quant_config.json", "ModelOpt")])
def test_a_file_that_changes_the_weights_is_refused(tmp_path, file, words):
    saved(tmp_path)
    edit(tmp_path / file, r=4)
    with pytest.raises(CompileError, match=words):
        load(tmp_path)


@pytest.mark.parametrize("pickled", [False, True])
def test_tensors_that_change_nothing_are_passed_over(tmp_path, pickled):
    model = saved(tmp_path)
    idle = {f"{LAYER}.rotary_emb.inv_freq": torch.ones(8), f"{LAYER}.q_proj.bias": torch.zeros(32)}
    idle |= {f"{LAYER}._extra_state": torch.zeros(0), "v_head.summary.weight": torch.ones(1, 32)}
    add_tensors(tmp_path, idle)
    if pickled:
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    torch.testing.assert_close(load(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "task", "expected"),
    [
        (hf.BertForPreTraining, "fill-mask", hf.BertForMaskedLM),
        (hf.BertForPreTraining, "feature-extraction", hf.BertModel),
        (hf.BertForSequenceClassification, "sentiment-analysis", hf.BertForSequenceClassification),
        (hf.LlamaForCausalLM, "feature-extraction", hf.LlamaModel),
    ],
)
def test_a_task_chooses_the_class_and_other_heads_are_left_out(tmp_path, kind, task, expected):
    original = saved(tmp_path, kind).base_model.state_dict()
    model = load(tmp_path, task)
    assert type(model) is expected and not model.absent_from_checkpoint
    assert all(tensor.equal(original[name]) for name, tensor in model.base_model.state_dict().items())


@pytest.mark.parametrize(
    ("task", "words"),
    [("token-classification", "was trained as a"), ("object-detection", "Its tasks are"), ("x", "There is no task")],
)
def test_a_task_that_does_not_fit_is_refused(tmp_path, task, words):
    saved(tmp_path, hf.BertForSequenceClassification)
    with pytest.raises(CompileError, match=words):
        load(tmp_path, task)


def test_a_task_or_a_revision_that_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(CompileError, match="A revision is for a Hugging Face id"):
        models.check_choices(tmp_path, "main", None)
    with pytest.raises(CompileError, match="A task is for a Hugging Face id or folder"):
        models.check_choices(torch.nn.ReLU(), None, "fill-mask")


@pytest.mark.parametrize(
    ("kind", "claims"),
    [
        (hf.MPNetModel, "MPNetForMaskedLM"),
        (hf.Qwen3Model, "Qwen3ForCausalLM"),
        (hf.BertModel, "BertForSequenceClassification"),
    ],
)
def test_a_sentence_transformers_folder_is_an_encoder(tmp_path, kind, claims):
    saved(tmp_path, kind, num_key_value_heads=2)
    edit(tmp_path / "config.json", architectures=[claims])
    add_pooling(tmp_path)
    model = load(tmp_path)
    assert type(model) is kind and tasks.task_of(model) == "feature-extraction" and not model.absent_from_checkpoint


def test_a_timm_config_keeps_its_classifier(tmp_path):
    config = hf.TimmWrapperConfig()
    for classes, expected in ((10, hf.AutoModelForImageClassification), (0, hf.AutoModel)):
        edit(tmp_path / "config.json", architecture="resnet18", num_classes=classes, pretrained_cfg={})
        assert tasks.model_class(config, locate(str(tmp_path)), None, False) is expected


def test_a_configs_paths_are_not_kept():
    config = {"files": [{"train": "/home/me/a.txt"}], "inner": {"vocabulary": "/home/me/b.txt", "sizes": [1, 2]}}
    assert configs.flattened(config) == {"inner.sizes": [1, 2]}


def test_a_config_alone_keeps_its_generation_config(tmp_path):
    saved(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    edit(tmp_path / "generation_config.json", eos_token_id=[2, 9], do_sample=True, top_k=7)
    settings = load(tmp_path).generation_config
    assert (settings.eos_token_id, settings.top_k) == ([2, 9], 7)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2,')
    with pytest.raises(CompileError, match=r"Cannot read generation_config\.json"):
        load(tmp_path)
