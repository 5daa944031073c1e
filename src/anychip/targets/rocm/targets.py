"""AMD GPUs. A code object runs on exactly the chip that it was built for."""

from anychip.core.target import IreeTarget, Loops, TritonChip

_LOOPS = Loops.on_gpu("all but contractions", "pipeline", 128)
_CDNA = ("gfx90a", "gfx942", "gfx950")
_RDNA = ("gfx1100", "gfx1101", "gfx1102", "gfx1151", "gfx1200", "gfx1201")
# IREE 3.14 has no description of this chip, though its LLVM knows it.
_GFX1102 = (
    '#hal.device.target<"hip", [#hal.executable.target<"rocm", "rocm-hsaco-fb", {abi = "hip", ukernels = "none", '
    'iree_codegen.target_info = #iree_gpu.target<arch = "gfx1102", features = "", wgp = <'
    "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = shuffle|arithmetic, "
    "subgroup_size_choices = [32, 64], max_workgroup_sizes = [1024, 1024, 1024], "
    "max_thread_count_per_workgroup = 1024, max_workgroup_memory_bytes = 65536, "
    "max_workgroup_counts = [2147483647, 2147483647, 2147483647], max_load_instruction_bits = 128>>}>]>"
)


def _rocm(chip: str) -> IreeTarget:
    device = f"gpu={_GFX1102}" if chip == "gfx1102" else "hip"
    return IreeTarget(
        f"rocm:{chip}",
        frozenset({chip}),
        flags=(f"--iree-hal-target-device={device}", f"--iree-rocm-target={chip}"),
        loops=_LOOPS,
        kernels=(TritonChip("hip", chip, 64 if chip in _CDNA else 32, (160 if chip == "gfx950" else 64) * 1024),),
        workspace=True,
    )


TARGETS = tuple(map(_rocm, (*_CDNA, *_RDNA)))
