"""A GPU holds a weight once, whichever entries and models read it. CUDA's driver is a stand-in, which counts bytes."""

import ctypes
import mmap
from pathlib import Path

import numpy as np
import pytest

import anychip

WIDTH = 4100  # so that the weight is larger than the slabs of IREE's Vulkan allocator
SHARED, SLACK = 4 * WIDTH * WIDTH, 1 << 19  # bytes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import torch
    from e2e.test_replay import with_driver
    from torch import nn

    class Model(nn.Module):
        """Both methods read `layer`. Calls read only a sum of `summed`, which is then freed."""

        def __init__(self):
            super().__init__()
            self.layer, self.summed = nn.Linear(WIDTH, WIDTH, bias=False), nn.Parameter(torch.randn(64, WIDTH))

        def forward(self, x):
            return self.layer(x) + self.summed.sum(0)

        def other(self, x):
            return self.layer(x).relu()

    folder, x = with_driver(tmp_path_factory.mktemp("driver")), torch.randn(1, WIDTH)
    anychip.compile(Model(), x, methods={"other": (x,)}, targets="vulkan,cuda:sm_90").save(folder / "model.anychip")
    return folder


def held_once(artifact, device, held, slack):
    """`held` gives the device's bytes."""
    start, models = held(), []
    for verify in (True, True, False):
        models.append(anychip.load(artifact, device, verify_weights=verify))
        assert SHARED - slack < held() - start < SHARED + slack
    x = np.ones((1, WIDTH), np.float32)
    before = models[0].other(x)
    for model in models[:-1]:
        model.close()
    assert device == "cuda" or np.array_equal(models[-1].other(x), before)
    models[-1].close()
    assert held() - start < slack


def test_on_vulkan(folder, vulkan):
    """lavapipe's memory is the process's own."""
    from anychip.targets import devices

    artifact, device = anychip.Artifact.open(folder / "model.anychip"), devices.usable("vulkan")[0]
    with anychip.load(artifact, "vulkan") as model:
        memory = model._executor.memory

    def held():
        with memory.queue.lock:
            memory.allocator.trim()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * mmap.PAGESIZE if device.emulated else -device.free_bytes()

    held_once(artifact, "vulkan", held, SHARED // 2)
    assert not memory._weights


def test_on_cuda(folder):
    from e2e.test_replay import in_a_process

    assert in_a_process(folder, __file__) == "holds\n"


@pytest.mark.slow
def test_a_model_and_an_llm_share_their_weights(vulkan):
    from cases import language_models

    artifact = anychip.compile(language_models.build("llama", num_hidden_layers=1), targets="vulkan")
    with anychip.load(artifact, "vulkan") as model:
        there = model._executor.memory._weights
        count = len(there)
        with anychip.LLM(artifact, "vulkan", kv_cache_bytes=1 << 16) as llm:
            assert (
                0 < count <= len(there) <= count + len(artifact.step().program.weights.keys() - artifact.weights.keys())
            )
            (answer,) = llm.generate([3, 1, 4], max_tokens=1, temperature=0)
        assert answer.token_ids == [model(np.array([[3, 1, 4]]))["logits"][0, -1].argmax()]
    assert not there


if __name__ == "__main__":
    anychip.load("model.anychip", "cuda", check=False).close()
    counter, load = ctypes.c_size_t.in_dll(ctypes.CDLL("libcuda.so.1"), "bytes_held"), anychip.load
    anychip.load = lambda *args, **options: load(*args, **options, check=False)  # its kernels do nothing
    held_once("model.anychip", "cuda", lambda: counter.value, SLACK)
    ctypes.c_size_t.in_dll(ctypes.CDLL("libcuda.so.1"), "bytes_there").value = counter.value + SLACK
    with pytest.raises(anychip.DeviceError, match=r"^cuda:sm_90 failed.{,200}free memory there"):
        anychip.load("model.anychip", "cuda")
    print("holds")


def test_a_checkpoint_is_rounded_once(monkeypatch):
    """For its fingerprint and for the code alike."""
    import torch

    from anychip.weights import derivations

    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    rounded, nearest = [], derivations.nearest
    artifact = anychip.compile(layers, torch.randn(2, 64), targets="cpu:x86-64-v3", quantize="int4")
    monkeypatch.setattr(derivations, "nearest", lambda *given: rounded.append(given) or nearest(*given))
    anychip.load(artifact.without_weights(), "cpu", layers.state_dict())
    assert len(rounded) == 2
