"""Vulkan's targets, which differ in the limits and the instructions that they assume."""

from anychip.core.records import replace
from anychip.core.target import IreeTarget, Loops, Spirv, matrix_feature, subgroup_feature

_NARROW_INDICES = "--iree-stream-resource-index-bits=32"  # push constants hold only 128 bytes
_PORTABLE = Spirv(integer_dot=True)  # within the limits that Vulkan 1.3 guarantees


def _vulkan(name: str, family: Spirv, threads: int, requires: set[str], rank: int) -> IreeTarget:
    """A Vulkan target, whose plain loops have workgroups of `threads`.

    IREE's default target has no 8, 16 or 64-bit types, and silently miscompiles data of those types. Ours have them.
    """
    features = "spirv:v1.6,cap:Shader,cap:GroupNonUniform"
    features += ",cap:CooperativeMatrixKHR,ext:SPV_KHR_cooperative_matrix" if family.tile else ""
    description = (
        '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
        f'{{iree_codegen.target_info = #iree_gpu.target<arch = "portable", features = "{features}", wgp = <'
        "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, "
        f"subgroup = {'shuffle' if family.subgroup else 'none'}, dot = dp4xi8toi32, "
        f"subgroup_size_choices = [{family.subgroup or 64}], max_workgroup_sizes = [{family.max_threads}, 128, 64], "
        f"max_thread_count_per_workgroup = {family.max_threads}, max_workgroup_memory_bytes = {family.shared_memory}, "
        "max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
    )
    return IreeTarget(
        name,
        frozenset(requires),
        rank,
        flags=(f"--iree-hal-target-device=gpu={description}", _NARROW_INDICES),
        loops=replace(Loops.on_gpu("all", "spirv_pipeline", threads), block=4, counted=True),
        kernels=(family,),
        lacks=frozenset({"bf16"}),
        relaxed_floats=True,
        workspace=True,
        replays=True,
        standalone=True,
        queued_allocations=False,
        queue_waits=False,
        empty_bindings=False,
    )


def _with_matrices(tile: int, subgroup: int, threads: int, rank: int) -> IreeTarget:
    """A target with cooperative matrices. Their types are among the features that a module's shaders ask for."""
    family = replace(_PORTABLE, max_threads=threads, shared_memory=1 << 15, subgroup=subgroup, tile=tile)
    requires = {f"workgroupsOf{threads}", "sharedMemoryOf32K", subgroup_feature(subgroup), matrix_feature(tile, "f16")}
    return _vulkan(f"vulkan:matrix-{tile}", family, 256, requires, rank)


PORTABLE = _vulkan("vulkan", _PORTABLE, 64, set(), 0)
MATRIX_16, MATRIX_8 = _with_matrices(16, 32, 1024, rank=3), _with_matrices(8, 8, 256, rank=2)
TARGETS = (
    PORTABLE,
    _vulkan("vulkan:desktop", replace(_PORTABLE, max_threads=256), 256, {"workgroupsOf256"}, 1),
    MATRIX_16,
    MATRIX_8,
)
