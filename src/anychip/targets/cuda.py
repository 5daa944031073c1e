"""NVIDIA GPUs, by compute capability."""

from anychip.targets.target import Loops, Target, TritonChip

_KB = 1024
_ALIGNMENT = "--iree-stream-resource-min-offset-alignment=256"  # tensors start on a cache line, as cudaMalloc's do
_LOOPS = Loops.on_gpu("all but contractions", "pipeline", 128)


def _cuda(arch: int, shared_memory: int, *, only_this_chip: bool = False) -> Target:
    # IREE 3.14 refuses sm_90 and later by name. Its own code is PTX, which the driver builds for any newer card,
    # so it is generated for sm_80, and only our kernels use the newer instructions.
    flags = ("--iree-hal-target-device=cuda", f"--iree-cuda-target=sm_{min(arch, 80)}", _ALIGNMENT)
    requires = frozenset(
        {f"sm_{arch}a" if only_this_chip else f"sm_{arch}", f"CUDA {'12.8' if arch >= 90 else '12.0'}"}
    )
    return Target(f"cuda:sm_{arch}", flags, requires, _LOOPS, arch, triton=TritonChip("cuda", arch, 32, shared_memory))


# sm_80 code also runs on sm_86, sm_89 and sm_120, which give a block 99 KB. wgmma exists on sm_90 alone.
TARGETS = (_cuda(80, 99 * _KB), _cuda(90, 227 * _KB, only_this_chip=True))
