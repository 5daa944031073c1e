"""The structures of `vulkan_core.h` that we ask the loader for, with the specification's names.

A structure that we read only the start of ends in `rest`, which is room for its other members.
"""

from collections.abc import Sequence
from ctypes import Structure, c_char, c_char_p, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar

MAX_MEMORY_TYPES, MAX_MEMORY_HEAPS = 32, 16
DEVICE_LOCAL, HOST_VISIBLE = 1, 2  # of VkMemoryPropertyFlagBits


def _words(names: str) -> list[tuple[str, type[c_uint32]]]:
    return [(name, c_uint32) for name in names.split()]


class _Chained(Structure):
    """A structure that starts with its type, and with the address of another."""

    TYPE: ClassVar[int]
    _fields_: ClassVar[Sequence[Any]] = (("sType", c_uint32), ("pNext", c_void_p))

    def __init__(self, **members: object):
        super().__init__(sType=self.TYPE, **members)


class ApplicationInfo(_Chained):
    TYPE = 0
    _fields_ = (
        ("pApplicationName", c_char_p),
        ("applicationVersion", c_uint32),
        ("pEngineName", c_char_p),
        *_words("engineVersion apiVersion"),
    )


class InstanceCreateInfo(_Chained):
    TYPE = 1
    _fields_ = (
        ("flags", c_uint32),
        ("pApplicationInfo", c_void_p),
        ("enabledLayerCount", c_uint32),
        ("ppEnabledLayerNames", c_void_p),
        ("enabledExtensionCount", c_uint32),
        ("ppEnabledExtensionNames", c_void_p),
    )


class Limits(Structure):
    _fields_ = (
        *_words("""maxImageDimension1D maxImageDimension2D maxImageDimension3D maxImageDimensionCube maxImageArrayLayers
            maxTexelBufferElements maxUniformBufferRange maxStorageBufferRange maxPushConstantsSize
            maxMemoryAllocationCount maxSamplerAllocationCount"""),
        ("bufferImageGranularity", c_uint64),
        ("sparseAddressSpaceSize", c_uint64),
        ("descriptorAndGraphicsLimits", c_uint32 * 38),  # from maxBoundDescriptorSets
        ("maxComputeSharedMemorySize", c_uint32),
        ("maxComputeWorkGroupCount", c_uint32 * 3),
        ("maxComputeWorkGroupInvocations", c_uint32),
        ("maxComputeWorkGroupSize", c_uint32 * 3),
        ("rest", c_uint8 * 256),
    )


class Properties(Structure):
    _fields_ = (
        *_words("apiVersion driverVersion vendorID deviceID deviceType"),
        ("deviceName", c_char * 256),
        ("pipelineCacheUUID", c_uint8 * 16),
        ("limits", Limits),
        ("sparseProperties", c_uint32 * 5),
    )


class Properties2(_Chained):
    TYPE = 1000059001
    _fields_ = (("properties", Properties),)


class FloatControlsProperties(_Chained):
    TYPE = 1000197000
    _fields_ = (
        *_words("""denormBehaviorIndependence roundingModeIndependence shaderSignedZeroInfNanPreserveFloat16
            shaderSignedZeroInfNanPreserveFloat32"""),
        ("rest", c_uint32 * 13),
    )


class Features(Structure):
    _fields_ = (
        ("graphicsAndIndexingFeatures", c_uint32 * 39),  # from robustBufferAccess to shaderCullDistance
        *_words("shaderFloat64 shaderInt64 shaderInt16"),
        ("rest", c_uint32 * 13),
    )


class MemoryType(Structure):
    _fields_ = _words("propertyFlags heapIndex")


class MemoryHeap(Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class MemoryProperties2(_Chained):
    TYPE = 1000059006
    _fields_ = (
        ("memoryTypeCount", c_uint32),
        ("memoryTypes", MemoryType * MAX_MEMORY_TYPES),
        ("memoryHeapCount", c_uint32),
        ("memoryHeaps", MemoryHeap * MAX_MEMORY_HEAPS),
    )


class MemoryBudgetProperties(_Chained):
    TYPE = 1000237000
    _fields_ = (("heapBudget", c_uint64 * MAX_MEMORY_HEAPS), ("heapUsage", c_uint64 * MAX_MEMORY_HEAPS))
