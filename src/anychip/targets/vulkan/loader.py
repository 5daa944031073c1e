"""Ask the Vulkan loader what IREE's bindings do not say about a device."""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import addressof, byref, c_void_p
from typing import TypeVar

from anychip.targets.vulkan import structs

T = TypeVar("T")
_API_VERSION = 1 << 22 | 2 << 12  # 1.2
_MAX_DEVICES = 64


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL({"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1"))


def _on_device(description: str, ask: Callable[[c_void_p, structs.Limits], T], default: T) -> T:
    """Query one physical device. `ask` gets the device whose name starts the `description`, and its limits."""
    vulkan, instance, found = _library(), c_void_p(), default
    application = structs.ApplicationInfo(apiVersion=_API_VERSION)
    request = structs.InstanceCreateInfo(pApplicationInfo=addressof(application))
    if vulkan.vkCreateInstance(byref(request), None, byref(instance)):
        raise OSError("the Vulkan loader did not start")
    count, handles = ctypes.c_uint32(_MAX_DEVICES), (c_void_p * _MAX_DEVICES)()
    vulkan.vkEnumeratePhysicalDevices(instance, byref(count), handles)
    for handle in map(c_void_p, handles[: count.value]):
        vulkan.vkGetPhysicalDeviceProperties(handle, byref(properties := structs.Properties()))
        if description.startswith(properties.deviceName.decode(errors="replace")):
            found = ask(handle, properties.limits)
    vulkan.vkDestroyInstance(instance, None)
    return found


def features(description: str) -> frozenset[str]:
    def ask(handle: c_void_p, limits: structs.Limits) -> frozenset[str]:
        flags, controls = structs.Features(), structs.FloatControlsProperties()
        _library().vkGetPhysicalDeviceFeatures(handle, byref(flags))
        _library().vkGetPhysicalDeviceProperties2(handle, byref(structs.Properties2(pNext=addressof(controls))))
        present = {name: getattr(flags, name) for name in ("shaderFloat64", "shaderInt64", "shaderInt16")}
        present["shaderSignedZeroInfNanPreserveFloat32"] = controls.shaderSignedZeroInfNanPreserveFloat32
        present["workgroupsOf256"] = (
            min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]) >= 256
        )
        return frozenset(name for name, value in present.items() if value)

    return _on_device(description, ask, frozenset())


@functools.cache
def max_buffer_bytes(description: str) -> int:
    return _on_device(description, lambda _, limits: int(limits.maxStorageBufferRange), 1 << 27)


def free_bytes(description: str) -> int:
    """The free bytes in the heap of the device's own that IREE uses, or 0 if the driver does not tell."""

    def ask(handle: c_void_p, _: structs.Limits) -> int:
        budgets = structs.MemoryBudgetProperties()
        memory = structs.MemoryProperties2(pNext=addressof(budgets))
        _library().vkGetPhysicalDeviceMemoryProperties2(handle, byref(memory))
        own = [
            kind for kind in memory.memoryTypes[: memory.memoryTypeCount] if kind.propertyFlags & structs.DEVICE_LOCAL
        ]
        # IREE 3.14 prefers memory that the host sees too, which without Resizable BAR is a heap of 256 MB.
        used = [kind for kind in own if kind.propertyFlags & structs.HOST_VISIBLE] or own
        return int(max((budgets.heapBudget[x.heapIndex] - budgets.heapUsage[x.heapIndex] for x in used), default=0))

    return _on_device(description, ask, 0)
