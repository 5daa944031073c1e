"""Vulkan's targets, which differ in the limits that they assume."""

from anychip.core.records import replace
from anychip.core.target import IreeTarget, Loops, Spirv

_NARROW_INDICES = "--iree-stream-resource-index-bits=32"  # push constants hold only 128 bytes


def _vulkan(name: str, threads: int, requires: frozenset[str] = frozenset(), rank: int = 0) -> IreeTarget:
    """A Vulkan target.

    IREE's default target has no 8, 16 or 64-bit types, and silently miscompiles data of those types.

    Ours have them, and use no subgroup operations, whose size differs by vendor.
    """
    maximum = max(threads, 128)
    description = (
        '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
        "{iree_codegen.target_info = "
        '#iree_gpu.target<arch = "portable", features = "spirv:v1.3,cap:Shader", wgp = <'
        "compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = none, "
        f"subgroup_size_choices = [64], max_workgroup_sizes = [{maximum}, 128, 64], "
        f"max_thread_count_per_workgroup = {maximum}, "
        "max_workgroup_memory_bytes = 16384, max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
    )
    return IreeTarget(
        name,
        requires,
        rank,
        flags=(f"--iree-hal-target-device=gpu={description}", _NARROW_INDICES),
        loops=replace(Loops.on_gpu("all", "spirv_pipeline", threads), block=4, counted=True),
        kernels=(Spirv(),),
        lacks=frozenset({"bf16", "f64"}),
        relaxed_floats=True,
        workspace=True,
        replays=True,
        standalone=True,
        queued_allocations=False,
        queue_waits=False,
        empty_bindings=False,
    )


TARGETS = (
    _vulkan("vulkan", 64),  # within the limits that Vulkan guarantees
    _vulkan("vulkan:desktop", 256, frozenset({"workgroupsOf256"}), rank=1),
)
