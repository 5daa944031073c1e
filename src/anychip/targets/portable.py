"""Vulkan and Metal: one build for the GPUs of every vendor."""

from anychip.targets.target import Loops, Target

# IREE's default Vulkan target has no 8, 16 or 64-bit types, and silently miscompiles data of those types. This one has
# them, uses no subgroup operations, whose size differs by vendor, and keeps to the limits that Vulkan guarantees.
_VULKAN = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
    "{iree_codegen.target_info = "
    '#iree_gpu.target<arch = "portable", features = "spirv:v1.3,cap:Shader", wgp = <'
    "compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = none, "
    "subgroup_size_choices = [64], max_workgroup_sizes = [128, 128, 64], max_thread_count_per_workgroup = 128, "
    "max_workgroup_memory_bytes = 16384, max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
)

_NARROW_INDICES = "--iree-stream-resource-index-bits=32"  # push constants hold only 128 bytes
_LOOPS = Loops.on_gpu("all", "spirv_pipeline", 64)

TARGETS = (
    Target(
        "vulkan",
        (f"--iree-hal-target-device=gpu={_VULKAN}", _NARROW_INDICES),
        frozenset(),
        _LOOPS,
        lacks=frozenset({"bf16", "f64"}),
        relaxed_floats=True,
    ),
    Target(
        "metal",
        ("--iree-hal-target-device=metal", "--iree-metal-compile-to-metallib=false", _NARROW_INDICES),
        frozenset(),
        _LOOPS,
        lacks=frozenset({"bf16", "f64"}),
    ),
)
