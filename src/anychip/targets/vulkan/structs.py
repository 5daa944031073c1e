"""The structures of `vulkan_core.h` that we use, with the specification's names.

Members that we neither read nor write are runs of words, whose names start with an underscore.
"""

from ctypes import Structure, c_char, c_char_p, c_float, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

MAX_MEMORY_TYPES, MAX_MEMORY_HEAPS = 32, 16
_TYPES: dict[str, Any] = {"": c_uint32, "64": c_uint64, "*": c_void_p, "f": c_float, "text": c_char_p, "8": c_uint8}


def _struct(members: str, kind: int | None = None, **nested: Any) -> Any:
    """A structure's class. A member is `name`, `name:type` or `name:type:count`, and of 32 bits if it has no type.

    With a `kind`, the structure starts with that as its `sType`, and with `pNext`.
    """
    fields = []
    for member in (members if kind is None else f"sType pNext:* {members}").split():
        name, element, count = f"{member}::".split(":")[:3]
        ctype = nested.get(element) or _TYPES[element]
        fields.append((name, ctype * int(count) if count else ctype))

    def initialise(self: Structure, **values: object) -> None:
        Structure.__init__(self, **values, sType=kind)

    return type("Struct", (Structure,), {"_fields_": fields} | ({} if kind is None else {"__init__": initialise}))


ApplicationInfo = _struct("pApplicationName:text applicationVersion pEngineName:text engineVersion apiVersion", 0)
_NAMES = "enabledLayerCount ppEnabledLayerNames:* enabledExtensionCount ppEnabledExtensionNames:*"
InstanceCreateInfo = _struct(f"flags pApplicationInfo:* {_NAMES}", 1)
DeviceQueueCreateInfo = _struct("flags queueFamilyIndex queueCount pQueuePriorities:*", 2)
DeviceCreateInfo = _struct(f"flags queueCreateInfoCount pQueueCreateInfos:* {_NAMES} pEnabledFeatures:*", 3)
ExtensionProperties = _struct("extensionName:char:256 specVersion", char=c_char)
QueueFamilyProperties = _struct("queueFlags queueCount timestampValidBits _granularity::3")

PhysicalDeviceLimits = _struct("""
    _images::7 maxStorageBufferRange maxPushConstantsSize maxMemoryAllocationCount _samplers _granularities:64:2
    _descriptorsAndGraphics::38 maxComputeSharedMemorySize maxComputeWorkGroupCount::3 maxComputeWorkGroupInvocations
    maxComputeWorkGroupSize::3 _viewports::13 _alignments:64:3 minStorageBufferOffsetAlignment:64 _samples::22
    timestampPeriod:f _rasterization::12 _copies:64:3""")
PhysicalDeviceProperties2 = _struct(
    "apiVersion driverVersion vendorID deviceID deviceType deviceName:char:256 pipelineCacheUUID:8:16"
    " limits:limits _sparse::5",
    1000059001,
    char=c_char,
    limits=PhysicalDeviceLimits,
)
PhysicalDeviceIDProperties = _struct("deviceUUID:8:16 _driver::8", 1000071004)
PhysicalDeviceSubgroupProperties = _struct("subgroupSize supportedStages supportedOperations _quads", 1000094000)
PhysicalDeviceSubgroupSizeControlProperties = _struct(
    "minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages", 1000225000
)
PhysicalDeviceFloatControlsProperties = _struct(
    "_independence::2 shaderSignedZeroInfNanPreserveFloat16 shaderSignedZeroInfNanPreserveFloat32 _others::7"
    " shaderRoundingModeRTEFloat16 _wider::5",
    1000197000,
)
CooperativeMatrixPropertiesKHR = _struct(
    "MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope", 1000506001
)

PhysicalDeviceFeatures2 = _struct("_graphics::39 shaderFloat64 shaderInt64 shaderInt16 _resources::13", 1000059000)
PhysicalDeviceVulkan11Features = _struct("storageBuffer16BitAccess _others::11", 49)
PhysicalDeviceVulkan12Features = _struct(
    "_drawing::2 storageBuffer8BitAccess _atomics::4 shaderFloat16 shaderInt8 _descriptors::28 timelineSemaphore"
    " _addresses::3 vulkanMemoryModel vulkanMemoryModelDeviceScope _others::4",
    51,
)
PhysicalDeviceVulkan13Features = _struct(
    "_robustness::7 subgroupSizeControl computeFullSubgroups _others::4 shaderIntegerDotProduct maintenance4", 53
)
PhysicalDeviceCooperativeMatrixFeaturesKHR = _struct("cooperativeMatrix _robustness", 1000506000)
PhysicalDeviceShaderBfloat16FeaturesKHR = _struct("shaderBFloat16Type _dot shaderBFloat16CooperativeMatrix", 1000141000)

MemoryType, MemoryHeap = _struct("propertyFlags heapIndex"), _struct("size:64 flags")
PhysicalDeviceMemoryProperties2 = _struct(
    f"memoryTypeCount memoryTypes:type:{MAX_MEMORY_TYPES} memoryHeapCount memoryHeaps:heap:{MAX_MEMORY_HEAPS}",
    1000059006,
    type=MemoryType,
    heap=MemoryHeap,
)
PhysicalDeviceMemoryBudgetPropertiesEXT = _struct(
    f"heapBudget:64:{MAX_MEMORY_HEAPS} heapUsage:64:{MAX_MEMORY_HEAPS}", 1000237000
)
MemoryRequirements = _struct("size:64 alignment:64 memoryTypeBits")
MemoryAllocateInfo = _struct("allocationSize:64 memoryTypeIndex", 5)
BufferCreateInfo = _struct("flags size:64 usage sharingMode queueFamilyIndexCount pQueueFamilyIndices:*", 12)
BufferCopy = _struct("srcOffset:64 dstOffset:64 size:64")
MemoryBarrier = _struct("srcAccessMask dstAccessMask", 46)

SemaphoreCreateInfo = _struct("flags", 9)
SemaphoreTypeCreateInfo = _struct("semaphoreType initialValue:64", 1000207002)
SemaphoreWaitInfo = _struct("flags semaphoreCount pSemaphores:* pValues:*", 1000207004)
TimelineSemaphoreSubmitInfo = _struct(
    "waitSemaphoreValueCount pWaitSemaphoreValues:* signalSemaphoreValueCount pSignalSemaphoreValues:*", 1000207003
)
SubmitInfo = _struct(
    "waitSemaphoreCount pWaitSemaphores:* pWaitDstStageMask:* commandBufferCount pCommandBuffers:*"
    " signalSemaphoreCount pSignalSemaphores:*",
    4,
)
CommandPoolCreateInfo = _struct("flags queueFamilyIndex", 39)
CommandBufferAllocateInfo = _struct("commandPool:* level commandBufferCount", 40)
CommandBufferBeginInfo = _struct("flags pInheritanceInfo:*", 42)
QueryPoolCreateInfo = _struct("flags queryType queryCount pipelineStatistics", 11)

ShaderModuleCreateInfo = _struct("flags codeSize:64 pCode:*", 16)
PipelineShaderStageCreateInfo = _struct("flags stage module:* pName:text pSpecializationInfo:*", 18)
PipelineShaderStageRequiredSubgroupSizeCreateInfo = _struct("requiredSubgroupSize", 1000225001)
ComputePipelineCreateInfo = _struct(
    "flags stage:stage layout:* basePipelineHandle:* basePipelineIndex", 29, stage=PipelineShaderStageCreateInfo
)
PushConstantRange = _struct("stageFlags offset size")
PipelineLayoutCreateInfo = _struct(
    "flags setLayoutCount pSetLayouts:* pushConstantRangeCount pPushConstantRanges:*", 30
)
DescriptorSetLayoutBinding = _struct("binding descriptorType descriptorCount stageFlags pImmutableSamplers:*")
DescriptorSetLayoutCreateInfo = _struct("flags bindingCount pBindings:*", 32)
DescriptorPoolSize = _struct("type descriptorCount")
DescriptorPoolCreateInfo = _struct("flags maxSets poolSizeCount pPoolSizes:*", 33)
DescriptorSetAllocateInfo = _struct("descriptorPool:* descriptorSetCount pSetLayouts:*", 34)
DescriptorBufferInfo = _struct("buffer:* offset:64 range:64")
WriteDescriptorSet = _struct(
    "dstSet:* dstBinding dstArrayElement descriptorCount descriptorType pImageInfo:* pBufferInfo:* pTexelBufferView:*",
    35,
)
