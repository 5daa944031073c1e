"""AMD GPUs. A code object runs on exactly the chip that it was built for."""

from anychip.core.target import IreeTarget, Loops, TritonChip

_LOOPS = Loops.on_gpu("all but contractions", "pipeline", 128)
_WAVES = {"gfx90a": 64, "gfx942": 64, "gfx950": 64, "gfx1100": 32, "gfx1201": 32}

TARGETS = tuple(
    IreeTarget(
        f"rocm:{chip}",
        frozenset({chip}),
        flags=("--iree-hal-target-device=hip", f"--iree-rocm-target={chip}"),
        loops=_LOOPS,
        kernels=(TritonChip("hip", chip, wave, (160 if chip == "gfx950" else 64) * 1024),),
    )
    for chip, wave in _WAVES.items()
)
