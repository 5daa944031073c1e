"""A target that cannot build the generation step takes nothing from the others."""

import pytest
from cases import language_models
from helpers.harness import CPU

import anychip
from anychip.cli import main
from anychip.targets import backend

pytestmark = pytest.mark.falls_back


def test_the_other_targets_still_generate(vulkan, monkeypatch, tmp_path, caplog, capsys):
    build = backend("vulkan").build

    def without_steps(program, target, options):
        if program.signature.donated:
            raise anychip.CompileError("It has no KV cache.")
        return build(program, target, options)

    model, path = language_models.build("gpt2", n_layer=1), tmp_path / "model.anychip"
    with monkeypatch.context() as patch:
        patch.setattr(backend("vulkan"), "build", without_steps)
        anychip.compile(model, targets=["vulkan", CPU]).save(path)
        assert "The code for vulkan gives logits, but cannot generate: It has no KV cache." in caplog.text
        assert anychip.compile(path, targets="vulkan").step().targets == [CPU]
        with pytest.raises(anychip.CompileError, match="It has no KV cache"):
            anychip.compile(path, targets="vulkan", strict=True)

    with anychip.LLM(path) as llm:
        assert llm.generate([5, 6, 7], max_tokens=8)[0].token_ids == language_models.greedy(model, [5, 6, 7], 8)
    with pytest.raises(anychip.DeviceError, match="could not be built for vulkan: It has no KV cache"):
        anychip.LLM(path, "vulkan")
    assert main(["inspect", str(path)]) == 0 and "vulkan: not built. It has no KV cache." in capsys.readouterr().out
    assert main(["compare", str(path), "--devices", "cpu,vulkan"]) == 0

    whole = anychip.compile(path, targets="vulkan")
    assert whole.step().targets == [CPU, "vulkan"] and not whole.step().unbuilt
    monkeypatch.setattr(backend("vulkan"), "build", without_steps)
    with pytest.raises(anychip.CompileError, match="It has no KV cache"):  # a rebuild loses no code
        anychip.compile(whole, targets="vulkan")
