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
from anychip.targets import devices
from anychip.targets.vulkan import loader, structs
from anychip.targets.vulkan.device import VulkanDevice

pytestmark = pytest.mark.usefixtures("vulkan")


def test_nothing_is_bound_that_a_shader_could_not_reach(monkeypatch):
    def outer(x, y, linear):
        return (x[:, None] + linear(y)[:, 0]).cumsum(1)[:, 0] + 0, y.repeat(1, 3)

    module, shapes = Lambda(outer, linear=nn.Linear(64, 64)), dynamic((0,), (0,))
    artifact = anychip.compile(module, (torch.randn(5), torch.randn(3, 64)), None, shapes, "vulkan")
    monkeypatch.setattr(VulkanDevice, "max_buffer_bytes", lambda _: 10_000)
    with pytest.raises(anychip.DeviceError, match=r"The weight .*linear.* would take 16,384 bytes"):
        anychip.load(artifact)
    monkeypatch.setattr(VulkanDevice, "max_buffer_bytes", lambda _: 100_000)
    model = anychip.load(artifact)
    for rows, columns, what in (30_000, 2, "An input"), (3000, 30, "The intermediate values"), (2, 140, "A result"):
        with pytest.raises(anychip.DeviceError, match=f"{what} would take .* at most 100,000"):
            model(np.ones(rows), np.ones((columns, 64)))
    assert model(np.ones(9), np.ones((9, 64)))[1].tolist() == [[1] * 192] * 9


def test_the_limit_is_read_from_the_driver():
    size = loader.max_buffer_bytes(devices.usable("vulkan")[0].description)
    assert size >= 1 << 27 and bin(size).strip("0b1") == ""  # Vulkan's least, and a power of two or one less
    assert loader.max_buffer_bytes("no such device") == 1 << 27


@pytest.mark.parametrize(
    ("types", "free"),
    [([(1, 0), (6, 1), (7, 0)], 8000), ([(1, 0), (6, 1), (7, 2)], 250), ([(1, 0), (6, 1)], 8000), ([(6, 1)], 0)],
    ids=["resizable BAR", "small BAR", "no BAR", "shared memory"],
)
def test_free_memory_is_that_of_the_heap_in_use(monkeypatch, types, free):
    def describe(_, reference):
        """It writes at the offsets of vulkan_core.h, and so also checks the declared structures."""
        memory = (ctypes.c_uint64 * 67).from_buffer(reference._obj)
        struct.pack_into(f"{1 + 2 * len(types)}I", memory, 16, len(types), *(n for pair in types for n in pair))
        budgets = (ctypes.c_uint64 * 34).from_address(memory[1])
        budgets[2:5], budgets[18:21] = (8100, 32000, 256), (100, 0, 6)

    monkeypatch.setattr(loader, "_library", lambda: SimpleNamespace(vkGetPhysicalDeviceMemoryProperties2=describe))
    monkeypatch.setattr(loader, "_on_device", lambda name, ask, default: ask(None, None))
    assert loader.free_bytes("card") == free


def test_the_structures_are_laid_out_as_vulkans():
    """The driver writes each one whole."""
    sizes = {"Limits": 504, "Properties": 824, "Properties2": 840, "Features": 220, "FloatControlsProperties": 88}
    sizes |= {"MemoryProperties2": 536, "MemoryBudgetProperties": 272, "ApplicationInfo": 48, "InstanceCreateInfo": 64}
    assert {name: ctypes.sizeof(getattr(structs, name)) for name in sizes} == sizes
    assert (structs.Properties.limits.offset, structs.Limits.maxComputeWorkGroupInvocations.offset) == (296, 232)
    assert {"workgroupsOf256", "shaderInt64", "shaderInt16"} <= devices.usable("vulkan")[0].features
