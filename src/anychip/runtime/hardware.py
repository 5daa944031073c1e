"""Ask the operating system and the vendors' libraries what a device can do. IREE's bindings do not say."""

import ctypes
import functools
import math
import os
import platform
import re
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from anychip.support.memory import read_report
from anychip.support.memory import usable_bytes as usable_bytes
from anychip.targets.cpu import architecture

T = TypeVar("T")


@functools.cache
def cpu() -> tuple[str, frozenset[str]]:
    """The processor's name and features."""
    info = read_report("/proc/cpuinfo").partition("\n\n")[0]
    name, flags = (re.search(rf"^(?:{key})\s*: (.*)", info, re.M) for key in ("model name", "flags|Features"))
    # NumPy has asked the processor itself, which is right under an emulator too, and on any operating system.
    asked = {name.lower(): present for name, present in np._core._multiarray_umath.__cpu_features__.items()}  # type: ignore[attr-defined]
    features = set(flags[1].split()) if flags else {*asked, "fma", "bmi1", "bmi2", "movbe", "abm"}
    features -= {name for name, present in asked.items() if not present}
    return name[1] if name else platform.processor() or architecture(), frozenset({architecture(), *features})


def usable_cores() -> int:
    """The cores that this process may run on, capped by its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = read_report("/sys/fs/cgroup/cpu.max").split()
    quota = quota or [read_report(f"/sys/fs/cgroup/cpu/cpu.cfs_{part}_us").strip() for part in ("quota", "period")]
    if all(part.isdigit() for part in quota):
        cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def stack_bytes() -> int:
    """Of the calling thread, or 0 where we cannot tell."""
    system = ctypes.CDLL(None) if os.name == "posix" else None
    if system is None or not hasattr(system, "pthread_getattr_np"):
        return 0
    system.pthread_self.restype = ctypes.c_void_p
    attributes, size = ctypes.create_string_buffer(256), ctypes.c_size_t()
    if not system.pthread_getattr_np(ctypes.c_void_p(system.pthread_self()), attributes):
        system.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        system.pthread_attr_destroy(attributes)
    return size.value


@functools.cache
def _library(*names: str) -> ctypes.CDLL:
    for name in names[:-1]:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return ctypes.CDLL(names[-1])


def rocm(ordinal: int) -> tuple[str, frozenset[str]]:
    driver = _library("libamdhip64.so", "amdhip64.dll")
    properties, version = ctypes.create_string_buffer(8192), ctypes.c_int()
    status = driver.hipGetDeviceProperties(properties, ordinal) or driver.hipRuntimeGetVersion(ctypes.byref(version))
    # The structure's layout changes between releases, but it holds just one such string.
    chip = re.search(rb"gfx[0-9a-f]+", properties.raw)
    if status or chip is None:
        raise OSError(f"HIP did not name the chip (status {status})")
    return f"{chip[0].decode()}, HIP {version.value}", frozenset({chip[0].decode()})


def _on_vulkan_device(name: str, ask: Callable[[Any, Any, Any], T], default: T) -> T:
    """`ask` gets the loader, the device whose description starts with its `name`, and its properties."""
    loader = _library("libvulkan.so.1", "libvulkan.1.dylib", "vulkan-1.dll")
    # A VkInstanceCreateInfo and its VkApplicationInfo, with nothing but their types and the version: 1.2.
    application = (ctypes.c_uint32 * 12)(*[0] * 11, 1 << 22 | 2 << 12)
    request, instance = (ctypes.c_uint64 * 8)(1, 0, 0, ctypes.addressof(application)), ctypes.c_void_p()
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)):
        raise OSError("the Vulkan loader did not start")
    count, handles = ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    properties, found = ctypes.create_string_buffer(2048), default
    loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    for handle in map(ctypes.c_void_p, handles[: count.value]):
        loader.vkGetPhysicalDeviceProperties(handle, properties)
        if name.startswith(properties.raw[20:].partition(b"\0")[0].decode(errors="replace")):
            found = ask(loader, handle, properties)
    loader.vkDestroyInstance(instance, None)
    return found


def vulkan(name: str) -> frozenset[str]:
    """The features that IREE's report leaves out."""

    def features(loader: Any, handle: Any, properties: Any) -> frozenset[str]:
        loader.vkGetPhysicalDeviceFeatures(handle, flags := (ctypes.c_uint32 * 55)())
        names = {"shaderFloat64": 39, "shaderInt64": 40, "shaderInt16": 41}  # places in VkPhysicalDeviceFeatures
        found = frozenset(feature for feature, place in names.items() if flags[place])
        controls = (ctypes.c_uint32 * 22)(1000197000)  # a VkPhysicalDeviceFloatControlsProperties
        loader.vkGetPhysicalDeviceProperties2(handle, (ctypes.c_uint64 * 256)(1000059001, ctypes.addressof(controls)))
        found |= {"shaderSignedZeroInfNanPreserveFloat32"} if controls[7] else set()
        # maxComputeWorkGroupInvocations and the first maxComputeWorkGroupSize, in the properties' limits
        return found | ({"workgroupsOf256"} if min(struct.unpack_from("II", properties, 296 + 232)) >= 256 else set())

    return _on_vulkan_device(name, features, frozenset())


@functools.cache
def vulkan_largest_buffer(name: str) -> int:
    """Its maxStorageBufferRange."""
    return int(_on_vulkan_device(name, lambda _, __, limits: struct.unpack_from("I", limits, 296 + 28)[0], 1 << 27))


def vulkan_free_bytes(name: str) -> int:
    """In the heap of the device's own that IREE uses, or 0 if the driver does not tell."""

    def free(loader: Any, handle: Any, _: Any) -> int:
        budgets = (ctypes.c_uint64 * 34)(1000237000)  # a VkPhysicalDeviceMemoryBudgetPropertiesEXT
        memory = (ctypes.c_uint64 * 67)(1000059006, ctypes.addressof(budgets))  # and its ...MemoryProperties2
        loader.vkGetPhysicalDeviceMemoryProperties2(handle, memory)
        types = list(struct.iter_unpack("II", bytes(memory)[20 : 20 + 8 * struct.unpack_from("I", memory, 16)[0]]))
        # IREE 3.14 prefers memory that the host sees too, which without Resizable BAR is a heap of 256 MB.
        own = {heap for flags, heap in types if flags & 3 == 3} or {heap for flags, heap in types if flags & 1}
        return int(max((budgets[2 + heap] - budgets[18 + heap] for heap in own), default=0))

    return _on_vulkan_device(name, free, 0)


def rocm_free_bytes(ordinal: int) -> int:
    driver, free, total = _library("libamdhip64.so", "amdhip64.dll"), ctypes.c_size_t(), ctypes.c_size_t()
    return 0 if driver.hipSetDevice(ordinal) or driver.hipMemGetInfo(*map(ctypes.byref, (free, total))) else free.value


def synchronize_rocm() -> None:
    _library("libamdhip64.so", "amdhip64.dll").hipDeviceSynchronize()
