"""Generation with models and targets that each need a compile of their own."""

import pytest
import transformers as hf
from cases import language_models
from cases.language_models import greedy
from helpers.harness import CPU
from helpers.plugins import substitute

import anychip
from anychip.core.records import replace
from anychip.targets import TARGETS


@pytest.mark.slow
def test_a_target_without_kernels_is_added_and_generates(monkeypatch):
    model = language_models.build("gemma2")
    artifact = anychip.compile(model, targets="cpu:riscv64")
    substitute(monkeypatch, replace(TARGETS[CPU], kernels=()))
    artifact = anychip.compile(artifact, targets=CPU)
    assert [(m.notes, {site.kernel for site in m.sites}) for m in artifact.step().modules] == [((), {None})] * 2
    language_models.assert_family(model, artifact, "cpu")


def test_the_entry_points_share_quantized_weights():
    model = language_models.build("qwen2", num_hidden_layers=1, layer_types=["full_attention"])
    artifact = anychip.compile(model, targets=CPU, quantize="int4")
    main, step = artifact.main, artifact.step()
    assert step.program.weights == main.program.weights
    assert {(b.weight, b.layout) for b in step.modules[0].bindings} == {
        (b.weight, b.layout) for b in main.modules[0].bindings
    }
    tokens = anychip.LLM(artifact).generate([5, 6, 7], max_tokens=20)[0].token_ids
    assert anychip.load(artifact)(input_ids=[[5, 6, 7, *tokens]])["logits"][0, 2:-1].argmax(-1).tolist() == tokens
    with pytest.raises(anychip.InputError, match="no tokenizer"):
        anychip.LLM(artifact).generate("text")


def test_longrope_generates_up_to_its_original_length():
    factors = {"short_factor": [1.5] * 8, "long_factor": [7.0] * 8, "original_max_position_embeddings": 48}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    sizes = language_models.SIZES | {"num_hidden_layers": 1, "original_max_position_embeddings": 48}
    model = hf.Phi3ForCausalLM(hf.Phi3Config(**sizes, rope_parameters=rope)).eval()
    llm = anychip.LLM(anychip.compile(model, targets=CPU))
    assert llm.generate([5, 6, 7])[0].token_ids == greedy(model, [5, 6, 7], 45)


@pytest.mark.falls_back
def test_a_model_whose_steps_differ_still_gives_logits(caplog):
    model = language_models.build("gpt2", n_layer=1)
    model.transformer.h[0].mlp.register_forward_hook(lambda _, __, y: y + y.cumsum(1))  # which no cache holds
    artifact = anychip.compile(model, targets=CPU)
    assert artifact.main.modules[0].checked_on and "cannot generate" in caplog.text
    with pytest.raises(anychip.ArtifactError, match=r"cannot generate: .* in steps, the logits"):
        anychip.LLM(artifact)
