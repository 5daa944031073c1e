"""Models with other caches than plain attention's generate transformers' tokens. tests/gpu runs them on any device."""

import pytest
from cases import encoder_decoders, fp8_cache, hybrid_models, language_models, speculation
from helpers.harness import CPU

import anychip

pytestmark = pytest.mark.usefixtures("vulkan")

HYBRIDS = {
    "qwen3.5": ["full", "recurrent"],
    "gemma4": ["full", "sliding"],
    "gpt-oss": ["full", "sliding"],
    "lfm2": ["full", "recurrent"],
    "deepseek-v3": ["full"],
}
RELATIVES = {"lfm2", "deepseek-v3", "marian", "m2m100"}
SLOW = {"gemma4", "whisper", "t5", *RELATIVES}
LOOPS = {"rotary", "norm"}  # which Vulkan fuses into generated kernels


def _marked(names):
    """The others have each kind of cache between them."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in names]


def compiled(name, model):
    """The artifact, and the devices to try."""
    targets = [CPU] if name in RELATIVES else [CPU, "vulkan"]
    artifact = anychip.compile(model, targets=targets)
    for module in artifact.step().modules:
        generated = {(site.op, site.detail) for site in module.sites if not (site.kernel or site.op in LOOPS)}
        assert module.checked_on and generated <= {("linear", "the matrix is too small")}
        assert module.target == CPU or not module.no_plan
    return artifact, [target.partition(":")[0] for target in targets]


@pytest.mark.parametrize("name", _marked(HYBRIDS))
def test_hybrid(name):
    artifact, devices = compiled(name, model := hybrid_models.build(name))
    groups = artifact.manifest.generation.groups
    assert [group.kind for group in groups] == HYBRIDS[name]
    assert name != "gemma4" or sum(len(group.caches) for group in groups) == 2  # for its four layers
    for device in devices:
        language_models.assert_family(model, artifact, device, 24 if device == "cpu" else 8)
        if device == "cpu" or name == "qwen3.5":
            fp8_cache.assert_generates(artifact, device)
    for device in devices[: 1 + (name == "qwen3.5")]:
        prompts = [list(range(5, 45)), [7], list(range(5, 20))][: 3 if device == "cpu" else 1]
        speculation.assert_unchanged(artifact, device, prompts, device == "cpu", temperature=0.8)


@pytest.mark.parametrize("name", _marked(encoder_decoders.CONFIGS))
def test_encoder_decoder(name):
    artifact, devices = compiled(name, model := encoder_decoders.build(name))
    for device in devices:  # Whisper's inputs are all of one length, so only long answers fill its cache
        encoder_decoders.assert_family(model, artifact, device, 40 if device == "cpu" or name == "whisper" else 18)
        if name == "bart":
            fp8_cache.assert_generates(artifact, device)
    if name != "whisper":
        speculation.assert_unchanged(artifact, "cpu", [list(range(5, 45)), [7, 8]], False, temperature=2.0)
        with pytest.raises(anychip.InputError, match="encoder-decoder"):
            anychip.LLM(artifact, speculative=artifact)
