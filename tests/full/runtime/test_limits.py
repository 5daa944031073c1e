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
from anychip.core.records import replace
from anychip.targets import devices
from anychip.targets.vulkan import physical, structs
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


def test_the_limits_are_read_from_the_driver():
    device = devices.usable("vulkan")[0]
    size = device.physical.limits.maxStorageBufferRange
    assert size >= 1 << 27 and bin(size).strip("0b1") == ""  # Vulkan's least, and a power of two or one less
    assert {"workgroupsOf256", "shaderInt64", "shaderInt16", "shaderIntegerDotProduct"} <= device.features


@pytest.mark.parametrize(
    ("types", "own", "staging", "free"),
    [
        ([(7, 0), (1, 0), (6, 1), (14, 1)], 1, 3, (8000, 8000)),
        ([(7, 2), (1, 0), (6, 1)], 1, 2, (8000, 250)),
        ([(0, 1), (1, 0), (6, 1)], 1, 2, (8000, 8000)),
        ([(15, 0)], 0, 0, (8000, 8000)),
    ],
    ids=["resizable BAR", "small BAR", "no BAR", "shared memory"],
)
def test_a_cards_whole_heap_is_used(monkeypatch, types, own, staging, free):
    """Each type is its flags and its heap. IREE's driver has only the second of the `free` sizes."""

    def describe(_, reference):
        """It writes at the offsets of vulkan_core.h, and so also checks the declared structures."""
        memory = (ctypes.c_uint64 * 67).from_buffer(reference._obj)
        struct.pack_into(f"{1 + 2 * len(types)}I", memory, 16, len(types), *(n for pair in types for n in pair))
        memory[35:41:2] = 8192, 32768, 256
        if memory[1]:
            budgets = (ctypes.c_uint64 * 34).from_address(memory[1])
            budgets[2:5], budgets[18:21] = (8100, 32000, 256), (100, 0, 6)

    card = devices.usable("vulkan")[0].physical
    monkeypatch.setattr(physical, "vk", SimpleNamespace(GetPhysicalDeviceMemoryProperties2=describe))
    assert (card.memory_types(on_host=False)[0], card.memory_types(on_host=True)[0]) == (own, staging)
    assert (card.free_bytes(visible=False), card.free_bytes(visible=True)) == free


def test_the_structures_that_a_driver_writes_have_vulkans_sizes():
    sizes = {"Limits": 504, "Properties2": 840, "Features2": 240, "FloatControlsProperties": 88, "IDProperties": 64}
    sizes |= {"MemoryProperties2": 536, "MemoryBudgetPropertiesEXT": 272, "SubgroupProperties": 32}
    sizes |= {"Vulkan11Features": 64, "Vulkan12Features": 208, "Vulkan13Features": 80}
    assert {name: ctypes.sizeof(getattr(structs, f"PhysicalDevice{name}")) for name in sizes} == sizes
    assert structs.PhysicalDeviceLimits.maxComputeWorkGroupInvocations.offset == 232


@pytest.mark.parametrize(
    ("dtype", "extra", "best"),
    [
        ("f16", (), "vulkan"),
        ("f16", ("subgroupsOf32", "cooperativeMatrix16x16x16f16"), "vulkan:matrix-16"),
        ("f16", ("subgroupsOf64", "cooperativeMatrix16x16x16f16"), "vulkan"),
        ("f16", ("subgroupsOf8", "cooperativeMatrix8x8x8f16"), "vulkan:matrix-8"),
        ("bf16", ("subgroupsOf32", "cooperativeMatrix16x16x16f16"), "vulkan"),
        (
            "bf16",
            ("subgroupsOf32", "cooperativeMatrix16x16x16f16", "cooperativeMatrix16x16x16bf16"),
            "vulkan:matrix-16",
        ),
    ],
)
def test_a_device_gets_the_variant_that_it_reports(built_once, dtype, extra, best):
    def build(folder):
        anychip.compile(nn.Linear(128, 128), torch.randn(9, 128), targets="vulkan", dtype=dtype).save(folder / "a")

    artifact, here = anychip.Artifact.open(built_once(f"variants-{dtype}", build) / "a"), devices.usable("vulkan")[0]
    common = {name for name in here.features if not name.startswith(("subgroupsOf", "cooperativeMatrix"))}
    card = replace(here, features=frozenset({*common, "cooperativeMatrix", *extra}))
    assert card.best_module(artifact.main).target == best
