"""What a Vulkan driver reports of one device: its features, its limits and its memory."""

import functools
from ctypes import Structure, byref, c_void_p

from anychip.core.target import matrix_feature, subgroup_feature
from anychip.targets.vulkan import structs
from anychip.targets.vulkan.loader import chained, instance, listed, vk

DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 1, 2, 4, 8  # of VkMemoryPropertyFlagBits
COMPUTE_STAGE = 0x20
_COMPUTE_QUEUE, _SHUFFLES, _SUBGROUP_SCOPE = 2, 0x11, 3
_F32, _FACTORS = 1, {0: "f16", 1000141000: "bf16"}  # of VkComponentTypeKHR
_CORE = (
    structs.PhysicalDeviceFeatures2,
    structs.PhysicalDeviceVulkan11Features,
    structs.PhysicalDeviceVulkan12Features,
    structs.PhysicalDeviceVulkan13Features,
)
_EXTENSIONS = {
    b"VK_KHR_cooperative_matrix": structs.PhysicalDeviceCooperativeMatrixFeaturesKHR,
    b"VK_KHR_shader_bfloat16": structs.PhysicalDeviceShaderBfloat16FeaturesKHR,
}


class PhysicalDevice:
    """One device. `enabled` are the structures of the features to turn on: all that it has, among those we name."""

    def __init__(self, handle: int):
        self.handle, properties = handle, structs.PhysicalDeviceProperties2()
        self._subgroups = structs.PhysicalDeviceSubgroupProperties()
        self._sizes = structs.PhysicalDeviceSubgroupSizeControlProperties()
        self._floats = structs.PhysicalDeviceFloatControlsProperties()
        vk.GetPhysicalDeviceProperties2(handle, chained(properties, self._subgroups, self._sizes, self._floats))
        self.limits = properties.limits
        present = listed(vk.EnumerateDeviceExtensionProperties, structs.ExtensionProperties, handle, None)
        self.extensions = [each.extensionName for each in present if each.extensionName in _EXTENSIONS]
        kinds = [*_CORE, *map(_EXTENSIONS.__getitem__, self.extensions)]
        vk.GetPhysicalDeviceFeatures2(handle, chained(*(reported := [kind() for kind in kinds])))
        self.enabled = [type(each)(**dict.fromkeys(_true_members(each), 1)) for each in reported]

    @property
    def features(self) -> frozenset[str]:
        """Their names, as a module's `requires` has them."""
        limits, sizes = self.limits, self._sizes
        found = {name for each in (*self.enabled, self._floats) for name in _true_members(each)}
        threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        found |= {f"workgroupsOf{count}" for count in (256, 1024) if threads >= count}
        found |= {"sharedMemoryOf32K"} if limits.maxComputeSharedMemorySize >= 1 << 15 else set()
        shuffles = self._subgroups.supportedOperations & _SHUFFLES == _SHUFFLES
        if shuffles and self._subgroups.supportedStages & COMPUTE_STAGE:
            chosen = sizes.requiredSubgroupSizeStages & COMPUTE_STAGE
            possible = (1 << n for n in range(8) if sizes.minSubgroupSize <= 1 << n <= sizes.maxSubgroupSize)
            found.update(map(subgroup_feature, possible if chosen else ()))
        if "cooperativeMatrix" in found:
            kind = structs.CooperativeMatrixPropertiesKHR
            for x in listed(vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR, kind, self.handle):
                square, sums = x.MSize == x.NSize == x.KSize, x.CType == x.ResultType == _F32
                if square and sums and x.AType == x.BType in _FACTORS and x.scope == _SUBGROUP_SCOPE:
                    found.add(matrix_feature(x.MSize, _FACTORS[x.AType]))
        return frozenset(found)

    def queue_family(self) -> tuple[int, int]:
        """The first family that computes, and the bits of its timestamps."""
        families = listed(vk.GetPhysicalDeviceQueueFamilyProperties, structs.QueueFamilyProperties, self.handle)
        return next((n, x.timestampValidBits) for n, x in enumerate(families) if x.queueFlags & _COMPUTE_QUEUE)

    def memory_types(self, on_host: bool) -> list[int]:
        """The types for the device's own buffers, or for those that the host copies through, the best first.

        The device's come from its largest heap, whether or not the host can see that.
        """
        vk.GetPhysicalDeviceMemoryProperties2(self.handle, byref(memory := structs.PhysicalDeviceMemoryProperties2()))
        needed, ranks = HOST_VISIBLE | HOST_COHERENT if on_host else DEVICE_LOCAL, {}
        for number, kind in enumerate(memory.memoryTypes[: memory.memoryTypeCount]):
            if (flags := kind.propertyFlags) & needed == needed and flags < 2 * HOST_CACHED:
                size = memory.memoryHeaps[kind.heapIndex].size
                ranks[number] = (-(flags & HOST_CACHED), flags & DEVICE_LOCAL) if on_host else (-size, flags)
        return sorted(ranks, key=ranks.__getitem__)

    def free_bytes(self, visible: bool) -> int:
        """The free bytes of the device's own heap, or 0 if it does not tell.

        With `visible`, it is the heap that the host sees too, which has 256 MB without Resizable BAR.
        """
        memory, budgets = structs.PhysicalDeviceMemoryProperties2(), structs.PhysicalDeviceMemoryBudgetPropertiesEXT()
        vk.GetPhysicalDeviceMemoryProperties2(self.handle, chained(memory, budgets))
        own = [x for x in memory.memoryTypes[: memory.memoryTypeCount] if x.propertyFlags & DEVICE_LOCAL]
        used = [kind for kind in own if kind.propertyFlags & HOST_VISIBLE and visible] or own
        return int(max((budgets.heapBudget[x.heapIndex] - budgets.heapUsage[x.heapIndex] for x in used), default=0))


def _true_members(flags: Structure) -> list[str]:
    return [name for name, *_ in flags._fields_[2:] if not name.startswith("_") and getattr(flags, name)]


@functools.cache
def physical_device(uuid: str, twin: int) -> PhysicalDevice:
    """The device with that UUID, in hexadecimal. Two drivers may serve one card, and `twin` says which to take."""
    found = []
    for handle in listed(vk.EnumeratePhysicalDevices, c_void_p, instance()):
        properties, identity = structs.PhysicalDeviceProperties2(), structs.PhysicalDeviceIDProperties()
        vk.GetPhysicalDeviceProperties2(handle, chained(properties, identity))
        if bytes(identity.deviceUUID).hex() == uuid:
            found.append(handle)
    if twin >= len(found):
        raise OSError("the Vulkan loader does not list the device")
    return PhysicalDevice(found[twin])
