"""What a card's Vulkan driver says of its memory."""

import ctypes
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.harness import Lambda, dynamic
from torch import nn

import anychip
from anychip.runtime import devices, hardware

pytestmark = pytest.mark.usefixtures("vulkan")


def test_nothing_is_bound_that_a_shader_could_not_reach(monkeypatch):
    def outer(x, y, linear):
        return (x[:, None] + linear(y)[:, 0]).cumsum(1)[:, 0] + 0, y.repeat(1, 3)

    module, shapes = Lambda(outer, linear=nn.Linear(64, 64)), dynamic((0,), (0,))
    artifact = anychip.compile(module, (torch.randn(5), torch.randn(3, 64)), None, shapes, "vulkan")
    monkeypatch.setattr(devices.Device, "largest_buffer", lambda _: 10_000)
    with pytest.raises(anychip.DeviceError, match=r"The weight .*linear.* would take 16,384 bytes"):
        anychip.load(artifact)
    monkeypatch.setattr(devices.Device, "largest_buffer", lambda _: 100_000)
    model = anychip.load(artifact)
    for rows, columns, what in (30_000, 2, "An input"), (3000, 30, "The intermediate values"), (2, 140, "A result"):
        with pytest.raises(anychip.DeviceError, match=f"{what} would take .* at most 100,000"):
            model(np.ones(rows), np.ones((columns, 64)))
    assert model(np.ones(9), np.ones((9, 64)))[1].tolist() == [[1] * 192] * 9


def test_the_limit_is_read_from_the_driver():
    size = hardware.vulkan_largest_buffer(devices.usable("vulkan")[0].description)
    assert size >= 1 << 27 and bin(size).strip("0b1") == ""  # Vulkan's least, and a power of two or one less
    assert hardware.vulkan_largest_buffer("no such device") == 1 << 27


@pytest.mark.parametrize(
    ("types", "free"),
    [([(1, 0), (6, 1), (7, 0)], 8000), ([(1, 0), (6, 1), (7, 2)], 250), ([(1, 0), (6, 1)], 8000), ([(6, 1)], 0)],
    ids=["resizable BAR", "small BAR", "no BAR", "shared memory"],
)
def test_free_memory_is_that_of_the_heap_in_use(monkeypatch, types, free):
    def describe(_, memory):
        struct.pack_into(f"{1 + 2 * len(types)}I", memory, 16, len(types), *(n for pair in types for n in pair))
        budgets = (ctypes.c_uint64 * 34).from_address(memory[1])
        budgets[2:5], budgets[18:21] = (8100, 32000, 256), (100, 0, 6)

    loader = SimpleNamespace(vkGetPhysicalDeviceMemoryProperties2=describe)
    monkeypatch.setattr(hardware, "_on_vulkan_device", lambda name, ask, default: ask(loader, None, None))
    assert hardware.vulkan_free_bytes("card") == free
