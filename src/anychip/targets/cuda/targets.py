"""NVIDIA GPUs, by compute capability."""

from anychip.core.records import replace
from anychip.core.target import IreeTarget, Loops, TritonChip

_KB = 1024
_ALIGNMENT = "--iree-stream-resource-min-offset-alignment=256"  # tensors start on a cache line, as cudaMalloc's do
# A large card holds this many workgroups at once. Starting more costs more than their work.
_LOOPS = replace(Loops.on_gpu("all but contractions", "pipeline", 128), max_workgroups=2112)


def _cuda(arch: int) -> IreeTarget:
    # IREE 3.14 refuses sm_90 and later by name. Its own code is PTX, which the driver builds for any newer card,
    # so it is generated for sm_80, and only our kernels use newer instructions.
    flags = ("--iree-hal-target-device=cuda", f"--iree-cuda-target=sm_{min(arch, 80)}", _ALIGNMENT)
    if arch == 90:  # wgmma exists on this chip alone
        requires, chip = {"sm_90a", "CUDA 12.8"}, TritonChip("cuda", 90, 32, 227 * _KB)
    else:  # the code must also fit the newer cards that may run it, and some give a block only 99 KB
        requires, chip = {f"sm_{arch}", "CUDA 12.0"}, TritonChip("cuda", min(arch, 80), 32, 99 * _KB)
    # IREE 3.14's own code for tensor cores is sometimes wrong: a small UNet's 1x1 convolutions in f16 are, on an H100.
    target = IreeTarget(f"cuda:sm_{arch}", frozenset(requires), arch, (chip,), flags=flags, loops=_LOOPS)
    return replace(target, matrix_units=False, workspace=True, replays=True)


TARGETS = tuple(map(_cuda, (75, 80, 86, 87, 89, 90, 100, 103, 110, 120)))
