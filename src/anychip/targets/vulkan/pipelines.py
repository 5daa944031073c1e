"""Shaders as compute pipelines. Everything here needs the queue's lock."""

import functools
import weakref
from ctypes import addressof, byref, c_void_p
from functools import partial

import numpy as np

from anychip.artifact.launch_plan import Kernel, Launch
from anychip.core.dtypes import Array
from anychip.targets.vulkan import structs
from anychip.targets.vulkan.loader import chained, created, vk
from anychip.targets.vulkan.physical import COMPUTE_STAGE
from anychip.targets.vulkan.queue import Queue

STORAGE_BUFFER, _FULL_SUBGROUPS = 7, 2


class Pipeline:
    """One kernel of a module's `code`, built for the buffers and the constants of a `launch` of it."""

    def __init__(self, queue: Queue, code: Array, kernel: Kernel, launch: Launch):
        self.set_layout, self.layout = _layouts(queue, len(launch.buffers), len(launch.constants))
        words = np.frombuffer(code[kernel.image_offset :][: kernel.image_size].tobytes(), np.uint32).copy()
        source = structs.ShaderModuleCreateInfo(codeSize=words.nbytes, pCode=words.ctypes.data)
        module, name = queue.create(vk.CreateShaderModule, source), kernel.entry_point.encode()
        stage = structs.PipelineShaderStageCreateInfo(stage=COMPUTE_STAGE, module=module, pName=name)
        size = structs.PipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=kernel.subgroup_size)
        if kernel.subgroup_size:
            stage.flags = _FULL_SUBGROUPS
            chained(stage, size)
        request = structs.ComputePipelineCreateInfo(stage=stage, layout=self.layout)
        try:
            self.handle = created(vk.CreateComputePipelines, queue.device, None, 1, byref(request), None)
        finally:
            vk.DestroyShaderModule(queue.device, module, None)
        destroy = partial(vk.DestroyPipeline, queue.device, self.handle, None)
        weakref.finalize(self, queue.release, partial(queue.after, destroy)).atexit = False


@functools.cache
def _layouts(queue: Queue, buffers: int, constants: int) -> tuple[int, int]:
    """Those of the descriptor set and of the pipeline."""
    kind = structs.DescriptorSetLayoutBinding
    bindings = (kind * buffers)(*(kind(n, STORAGE_BUFFER, 1, COMPUTE_STAGE) for n in range(buffers)))
    request = structs.DescriptorSetLayoutCreateInfo(bindingCount=buffers, pBindings=addressof(bindings))
    handle = c_void_p(set_layout := queue.create(vk.CreateDescriptorSetLayout, request))
    pushed = structs.PushConstantRange(COMPUTE_STAGE, 0, 4 * constants)
    request = structs.PipelineLayoutCreateInfo(setLayoutCount=1, pSetLayouts=addressof(handle))
    request.pushConstantRangeCount, request.pPushConstantRanges = int(constants > 0), addressof(pushed)
    return set_layout, queue.create(vk.CreatePipelineLayout, request)
