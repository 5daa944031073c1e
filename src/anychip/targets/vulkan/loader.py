"""The Vulkan loader, through ctypes: its functions, and the one instance of this process."""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import Structure, addressof, byref, c_char_p, c_uint32, c_uint64, c_void_p
from itertools import pairwise
from typing import Any

from anychip.support import forks
from anychip.targets.vulkan import structs

_API_VERSION = 1 << 22 | 3 << 12  # 1.3
DEVICE_LOST = -4
_ERRORS = {
    -1: "OUT_OF_HOST_MEMORY",
    -2: "OUT_OF_DEVICE_MEMORY",
    -3: "INITIALIZATION_FAILED",
    DEVICE_LOST: "DEVICE_LOST",
    -7: "EXTENSION_NOT_PRESENT",
    -8: "FEATURE_NOT_PRESENT",
    -9: "INCOMPATIBLE_DRIVER",
    -10: "TOO_MANY_OBJECTS",
}
# The parameters of each function: p for a pointer or a handle, w for 32 bits and d for 64. With !, it gives a result.
_DECLARATIONS = """
    CreateInstance:ppp! EnumeratePhysicalDevices:ppp! EnumerateDeviceExtensionProperties:pppp!
    GetPhysicalDeviceProperties2:pp GetPhysicalDeviceFeatures2:pp GetPhysicalDeviceMemoryProperties2:pp
    GetPhysicalDeviceQueueFamilyProperties:ppp GetPhysicalDeviceCooperativeMatrixPropertiesKHR:ppp!
    CreateDevice:pppp! GetDeviceQueue:pwwp QueueSubmit:pwpp!
    CreateSemaphore:pppp! WaitSemaphores:ppd! GetSemaphoreCounterValue:ppp!
    CreateBuffer:pppp! DestroyBuffer:ppp GetBufferMemoryRequirements:ppp BindBufferMemory:pppd!
    AllocateMemory:pppp! FreeMemory:ppp MapMemory:ppddwp!
    CreateCommandPool:pppp! AllocateCommandBuffers:ppp! FreeCommandBuffers:ppwp BeginCommandBuffer:pp!
    EndCommandBuffer:p! CmdCopyBuffer:pppwp CmdFillBuffer:ppddw CmdPipelineBarrier:pwwwwpwpwp CmdBindPipeline:pwp
    CmdBindDescriptorSets:pwpwwpwp CmdPushConstants:ppwwwp CmdDispatch:pwww CmdResetQueryPool:ppww
    CmdWriteTimestamp:pwpw CreateQueryPool:pppp! DestroyQueryPool:ppp GetQueryPoolResults:ppwwdpdw!
    CreateShaderModule:pppp! DestroyShaderModule:ppp CreateComputePipelines:ppwppp! DestroyPipeline:ppp
    CreatePipelineLayout:pppp! CreateDescriptorSetLayout:pppp! CreateDescriptorPool:pppp! DestroyDescriptorPool:ppp
    AllocateDescriptorSets:ppp! UpdateDescriptorSets:pwpwp
"""
_PROTOTYPES = dict(each.split(":") for each in _DECLARATIONS.split())
_CTYPES = {"p": c_void_p, "w": c_uint32, "d": c_uint64}


class VulkanError(RuntimeError):
    """A function has given an error code."""

    def __init__(self, function: str, code: int):
        super().__init__(f"vk{function} gave {f'VK_ERROR_{_ERRORS[code]}' if code in _ERRORS else code}")
        self.is_out_of_memory = code in (-1, -2, -10)


class _Functions:
    """Vulkan's functions, by their names without "vk". Those that give a result raise `VulkanError` for an error."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        find = _library().vkGetInstanceProcAddr
        find.argtypes, find.restype = (c_void_p, c_char_p), c_void_p
        address = find(None if name == "CreateInstance" else instance(), f"vk{name}".encode())
        if not address:
            raise OSError(f"the Vulkan loader lacks vk{name}")
        letters, checked, _ = _PROTOTYPES[name].partition("!")
        function = ctypes.CFUNCTYPE(ctypes.c_int32 if checked else None, *map(_CTYPES.__getitem__, letters))(address)
        if checked:
            function.errcheck = functools.partial(_checked, name)  # type: ignore[assignment]
        setattr(self, name, function)
        return function


def _checked(name: str, code: int, *_: object) -> int:
    if code < 0:
        raise VulkanError(name, code)
    return code


vk = _Functions()


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL({"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1"))


@functools.cache
def instance() -> int:
    application = structs.ApplicationInfo(apiVersion=_API_VERSION)
    request = structs.InstanceCreateInfo(pApplicationInfo=addressof(application))
    return created(vk.CreateInstance, byref(request), None)


def created(function: Callable[..., Any], *arguments: object) -> int:
    """The handle that `function` writes to its last argument."""
    function(*arguments, byref(handle := c_void_p()))
    return handle.value or 0


def listed(function: Callable[..., Any], kind: Any, *arguments: object) -> list[Any]:
    """The items that `function` enumerates, through its last two arguments."""
    function(*arguments, byref(count := c_uint32()), None)
    items = (kind * count.value)(*(kind() for _ in range(count.value)))
    function(*arguments, byref(count), items)
    return list(items[: count.value])


def chained(*parts: Structure) -> Any:
    """A reference to the first structure, which now leads to the others. The caller keeps them alive."""
    for part, following in pairwise(parts):
        part.pNext = addressof(following)
    return byref(parts[0])


def _start_afresh() -> None:
    instance.cache_clear()
    vars(vk).clear()


forks.in_child(_start_afresh)
