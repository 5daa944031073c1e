"""`weights=` takes another checkpoint of the same model, with its folder's settings, and refuses any other."""

import pytest
import torch
import transformers as hf
from cases import language_models
from helpers.folders import add_pooling, add_tensors, edit, saved
from helpers.harness import CPU, assert_same
from torch import nn, randn

import anychip

IDS, LAYER = torch.arange(3, 40)[None], "model.layers.0.self_attn"


def compiled(folder, kind, **config):
    saved(folder, kind, **config)
    language_models.tokenizer().save_pretrained(folder)
    return anychip.compile(folder, targets=CPU)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("llama"), hf.LlamaForCausalLM)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("bert"), hf.BertForSequenceClassification, id2label={0: "cat", 1: "dog"})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 2}, "num_hidden_layers is 2, and was 1"),
        ({"num_attention_heads": 4}, "num_attention_heads is 4, and was 2"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu', and was 'silu'"),
        ({"rms_norm_eps": 1e-3}, "rms_norm_eps"),
        ({"rope_parameters": ..., "rope_theta": 5e5}, "rope_theta is 500000"),
        ({"rope_parameters": ..., "rope_scaling": {"type": "linear", "factor": 2.0}}, "factor is 2"),
        ({"model_type": "granite"}, "model_type"),
        ({"is_causal": False}, "is_causal"),
        ({"compression_config": {"format": "float-quantized"}}, "is quantized"),
    ],
)
def test_a_config_that_changes_the_answer_is_refused(llama, tmp_path, changes, words):
    saved(tmp_path)
    edit(tmp_path / "config.json", **changes)
    for start in (anychip.load, anychip.LLM):
        with pytest.raises(anychip.WeightsError, match=words):
            start(llama, "cpu", tmp_path)


def test_what_changes_no_answer_is_passed_over(llama, tmp_path):
    model = saved(tmp_path)
    older = {"rope_parameters": ..., "rope_theta": 1e4, "rope_scaling": None, "head_dim": ..., "mlp_bias": ...}
    notes = {"transformers_version": "4.40.0", "use_cache": False, "attention_dropout": 0.1, "trained_by": "us"}
    edit(tmp_path / "config.json", **older, **notes, pad_token_id=0, torch_dtype="float16")
    add_tensors(tmp_path, {f"{LAYER}.rotary_emb.inv_freq": torch.ones(8), "v_head.summary.weight": torch.ones(1, 32)})
    assert_same(anychip.load(llama, "cpu", tmp_path)(IDS)["logits"], model(IDS).logits)


@pytest.mark.parametrize("remembers", [True, False], ids=["with provenance", "without"])
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.mlp.up_proj.weight",
        f"{LAYER}.q_proj.bias",
        f"{LAYER}.q_norm.weight",
        f"{LAYER}.q_proj.weight_scale",
        f"base_model.model.{LAYER}.v_proj.lora_A.weight",
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(llama, tmp_path, name, remembers):
    artifact = llama if remembers else llama.with_metadata(provenance=None)
    with pytest.raises(anychip.WeightsError, match=f"would change the answer.*{name}"):
        anychip.load(artifact, "cpu", saved(tmp_path).state_dict() | {name: torch.ones(32)})


@pytest.mark.parametrize(
    ("file", "words"), [("adapter_config.json", "has an adapter"), ("hf_quant_config.json", "is quantized")]
)
def test_a_file_that_changes_the_weights_is_refused(llama, tmp_path, file, words):
    saved(tmp_path)
    edit(tmp_path / file, r=4)
    with pytest.raises(anychip.WeightsError, match=words):
        anychip.load(llama, "cpu", tmp_path)


def test_a_folder_brings_its_settings_for_generating(llama, tmp_path):
    model = saved(tmp_path)
    first, *_ = language_models.greedy(model, [5, 6], 1)
    edit(tmp_path / "generation_config.json", suppress_tokens=[first], eos_token_id=[2, 9])
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }} is")
    with anychip.LLM(llama, "cpu", tmp_path) as llm:
        expected = language_models.greedy(model, [5, 6], 3, suppress_tokens=[first])
        assert llm.generate([5, 6], max_tokens=3)[0].token_ids == expected
        assert llm.generate([5, 6], logit_bias={9: 100})[0].token_ids == [9]
        (chat,) = llm.chat([{"role": "user", "content": "the sky"}], max_tokens=5)
        assert chat.token_ids == llm.generate("the sky is", max_tokens=5)[0].token_ids


def test_a_folder_brings_its_labels(classifier, tmp_path):
    settings = {"id2label": {0: "wet", 1: "warm"}, "problem_type": "multi_label_classification"}
    model, words = saved(tmp_path, hf.BertForSequenceClassification, **settings), language_models.tokenizer()
    words.save_pretrained(tmp_path)
    found = anychip.Pipeline(anychip.load(classifier, "cpu", tmp_path))("the sky")["labels"]
    scores = model(**words("the sky", return_tensors="pt")).logits[0].sigmoid().tolist()
    expected = dict(zip(("wet", "warm"), scores, strict=True))
    assert {each["label"]: each["score"] for each in found} == pytest.approx(expected, abs=1e-5)


def another_vocabulary(folder):
    words = language_models.tokenizer()
    words.add_tokens(["sky"])
    words.save_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (another_vocabulary, "gives other tokens"),
        (lambda folder: edit(folder / "tokenizer_config.json", split_special_tokens=True), "split_special_tokens"),
        (lambda folder: edit(folder / "config.json", sentence_transformers={"activation_fn": "Tanh"}), "its scores"),
        (add_pooling, "modules"),
    ],
)
def test_a_folder_that_treats_texts_otherwise_takes_only_tensors(classifier, tmp_path, change, words):
    module = saved(tmp_path, hf.BertForSequenceClassification)
    change(tmp_path)
    model = anychip.load(classifier, "cpu", tmp_path)
    assert_same(model(IDS)["logits"], module(IDS).logits)
    with pytest.raises(anychip.WeightsError, match=words):
        anychip.Pipeline(model)("the sky")


def test_another_head_with_the_same_tensors_is_refused(classifier, tmp_path):
    saved(tmp_path, hf.BertForSequenceClassification)
    edit(tmp_path / "config.json", architectures=["BertForTokenClassification"])
    with pytest.raises(anychip.WeightsError, match="architectures is"):
        anychip.load(classifier, "cpu", tmp_path)


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)
        self.for_training, self.factor = nn.Linear(4, 1), factor

    def forward(self, x):
        return self.norm(self.layer(x)) * self.factor

    def get_extra_state(self):
        return {"factor": self.factor}


def test_a_modules_extra_state_is_compared():
    artifact, tuned = anychip.compile(Scaled(2.0), x := randn(3, 4), targets=CPU), Scaled(2.0).eval()
    assert_same(anychip.load(artifact, weights=tuned.state_dict())(x), tuned(x).detach())
    with pytest.raises(anychip.WeightsError, match="extra state"):
        anychip.load(artifact, weights=Scaled(3.0).state_dict())
    with pytest.raises(anychip.WeightsError, match=r"layer\.bias"):
        anychip.load(artifact, weights=tuned.state_dict() | {"layer.bias": randn(4)})
