"""Every kind of model that `compile` takes, and what it says about those that it cannot compile."""

import copy
import threading
from collections import OrderedDict

import pytest
import torch
import transformers as hf
from cases.families import encoder_decoder_sizes, sizes, text_sizes, tokens
from cases.language_models import greedy
from helpers.harness import CPU, DYNAMIC, Lambda, assert_same, kernels, without_fusion
from torch import nn, randn

import anychip
from anychip.lowering.iree import driver


def test_the_users_module_is_never_changed():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    module.lock = threading.Lock()
    before, x, random = copy.deepcopy(module.state_dict()), randn(3, 4), torch.get_rng_state()
    artifact = anychip.compile(module, (x,), targets=[CPU], dtype="f16")
    assert module.training and module[0].weight.requires_grad and torch.get_rng_state().equal(random)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    expected = module.eval()(x).detach().half()
    module[0].weight.data.zero_()  # nor does the artifact follow the module
    assert_same(anychip.load(artifact)(x), expected)


def test_exported_program_and_pt2(tmp_path):
    module, x = nn.Sequential(nn.Linear(6, 5), nn.GELU()), randn(7, 6)
    exported = torch.export.export(module, (randn(2, 6),), dynamic_shapes=({0: DYNAMIC},))
    torch.export.save(exported, tmp_path / "model.pt2")
    for source in (exported, tmp_path / "model.pt2"):
        artifact = anychip.compile(source, targets=[CPU])
        assert kernels(artifact) == ["vector.matmul"]
        assert_same(anychip.load(artifact)(input=x), module(x).detach())


def test_hugging_face_folder_with_optional_inputs(tmp_path):
    module = hf.BertModel(hf.BertConfig(**text_sizes(initializer_range=0.2))).eval()
    module.save_pretrained(tmp_path)
    artifact = anychip.compile(tmp_path, targets=[CPU])
    model, call = anychip.load(artifact), tokens(3, 9)
    assert None not in kernels(artifact)
    ids, mask = call.values()
    for args, kwargs in [((ids,), {}), ((ids, mask), {"return_dict": True}), ((ids, None, ids % 2), {})]:
        with torch.no_grad():
            assert_same(model(*args, **kwargs), dict(module(*args, **kwargs)))
    with pytest.raises(anychip.InputError, match=r"sequence in 1\.\.80, called with 81"):
        model(**tokens(1, 81))


def test_a_config_alone_compiles_and_takes_a_folder_of_weights(tmp_path):
    module = hf.LlamaForCausalLM(hf.LlamaConfig(**text_sizes(num_key_value_heads=2, tie_word_embeddings=True))).eval()
    module.save_pretrained(tmp_path / "weights", max_shard_size="40KB")
    module.config.save_pretrained(tmp_path / "config")
    artifact = anychip.compile(tmp_path / "config", targets=[CPU])
    assert not artifact.has_weights and artifact.main.modules[0].checked_on
    model, call = anychip.load(artifact, weights=tmp_path / "weights"), tokens(2, 33)
    assert model.status == "checked with other weights"
    assert_same(model(**call)["logits"], module(**call).logits.detach())
    (answer,) = anychip.LLM(artifact, weights=tmp_path / "weights").generate([5, 6], max_tokens=9)
    assert answer.token_ids == greedy(module, [5, 6], 9)


@torch.library.custom_op("tests::unlowered", mutates_args=())
def unlowered(x: torch.Tensor) -> torch.Tensor:
    return x + 1


unlowered.register_fake(torch.empty_like)


def test_an_op_that_cannot_be_compiled_is_named_in_a_few_lines():
    module = nn.Sequential(OrderedDict(inner=Lambda(lambda x: unlowered(x) * 2)))
    with pytest.raises(
        anychip.CompileError, match=rf"tests\.unlowered for {CPU}, in inner \(.*test_models_in\.py:\d+\)"
    ) as caught:
        anychip.compile(module, (randn(3),), targets=[CPU])
    assert len(str(caught.value)) < 600


def test_a_layer_that_clamps_its_overflows_compiles_in_f16():
    config = hf.BartConfig(**encoder_decoder_sizes(encoder_layers=1, vocab_size=9))
    artifact = anychip.compile(hf.BartModel(config).encoder, dtype="f16", targets=CPU)
    assert artifact.main.module(CPU).checked_on


def test_a_softmax_that_iree_cannot_place_keeps_the_models_kernels(monkeypatch):
    without_fusion(monkeypatch)
    monkeypatch.setattr("anychip.lowering.passes.fuse.fuse_attention._from_matmuls", lambda op, b: None)
    tried, generate = [], driver._generate
    monkeypatch.setattr(driver, "_generate", lambda *args: tried.append(args[0].target) or generate(*args))
    model = hf.BloomModel(hf.BloomConfig(vocab_size=211, hidden_size=48, n_layer=1, n_head=6))
    module = anychip.compile(model.half(), targets=CPU, cache=False).main.module(CPU)
    assert module.checked_on and not module.notes
    assert tried[-1].loops.softmaxes, "IREE can now compile this, so `Loops.softmaxes` can go"


def test_a_guard_on_strides_does_not_rule_out_a_batch_of_one():
    front = {"conv_dim": [16], "conv_stride": [50], "conv_kernel": [50], "num_conv_pos_embeddings": 4}
    model, x = hf.WavLMModel(hf.WavLMConfig(**sizes(**front))).eval(), randn(1, 700)
    found = anychip.load(anychip.compile(model, targets=CPU))(input_values=x)
    assert_same(found["last_hidden_state"], model(x).last_hidden_state.detach())


def test_a_classifier_reads_the_last_end_token():
    config = hf.BartConfig(**encoder_decoder_sizes(encoder_layers=1, decoder_layers=1, vocab_size=9), init_std=0.3)
    module, ids = hf.BartForSequenceClassification(config).eval(), torch.tensor([[0, 5, 2, 7, 2], [0, 2, 6, 2, 1]])
    model = anychip.load(anychip.compile(module, targets=CPU))
    with torch.no_grad():
        assert_same(model(ids, (ids != 1).long())["logits"], module(ids, (ids != 1).long()).logits)
    with pytest.raises(anychip.InputError):
        model([[0, 5, 6]])


def test_a_checkpoint_may_lack_only_what_inference_does_not_read(tmp_path):
    def saved(without):
        config = hf.ViTConfig(**sizes(num_hidden_layers=0, image_size=8, patch_size=4))
        config.encoder_stride = 4
        module = hf.ViTForMaskedImageModeling(config)
        module.save_pretrained(tmp_path, state_dict={k: v for k, v in module.state_dict().items() if without not in k})
        return tmp_path

    with pytest.raises(anychip.CompileError, match="lacks decoder"):
        anychip.compile(saved("decoder"), targets=CPU)
    assert anychip.compile(saved("mask_token"), targets=CPU).main.module(CPU).checked_on
