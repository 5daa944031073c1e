"""Each family generates transformers' greedy tokens. tests/gpu runs them all on any device."""

import numpy as np
import pytest
from cases import fp8_cache, language_models
from cases.sampling import ways
from helpers.harness import CPU

import anychip
from anychip.core import paging
from anychip.runtime.checking import step_check
from anychip.runtime.stepper import Stepper
from anychip.runtime.weight_store import WeightStore
from anychip.targets import devices

pytestmark = pytest.mark.usefixtures("vulkan")

ONE_LAYER = {"llama", "qwen3", "mistral", "gemma", "phi"}


@pytest.mark.parametrize("name", language_models.CONFIGS)
def test_family(name):
    model = language_models.build(name, **{"num_hidden_layers": 1} if name in ONE_LAYER else {})
    artifact = anychip.compile(model, targets=[CPU, "vulkan"])
    for module in artifact.step().modules:
        assert module.checked_on and not module.notes
        assert all(site.kernel for site in module.sites if site.op in ("cache", "attention", "sampling"))
    for device, count in [("cpu", 24), ("vulkan", 8)]:  # enough to cross a page's end
        language_models.assert_family(model, artifact, device, count)
        if name == "gemma2":
            fp8_cache.assert_generates(artifact, device)
        if name == "llama":
            assert_samples_in_place(artifact, device)


def assert_samples_in_place(artifact, device):
    step = artifact.step()
    stepper = Stepper(artifact, step, *devices.candidates(artifact, step, device)[0], WeightStore(artifact), None)
    stepper.allocate([5] * len(stepper.layout.groups))
    first = stepper._caches["caches.0"]
    batch = paging.make_batch(
        [paging.SequenceChunk(range(70), 0, [paging.Pages(range(1, 6))], 70)], ways(stepper.vocabulary, 70)
    )
    choices = stepper.start(batch)()
    assert step_check.wrong_choice(batch, stepper.logits(), choices) is None
    assert len({*choices[:, 0]}) > 40
    old, new = (stepper._executor.memory.download(view, "f32")[1:5] for view in (first, stepper._caches["caches.0"]))
    assert new.all() and np.array_equal(old, new)
