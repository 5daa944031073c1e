"""AMD GPUs. A code object runs on exactly the chip that it was built for."""

from anychip.targets.target import Loops, Target

_LOOPS = Loops.on_gpu("all but contractions", "pipeline", 128)

TARGETS = tuple(
    Target(f"rocm:{chip}", ("--iree-hal-target-device=hip", f"--iree-rocm-target={chip}"), frozenset({chip}), _LOOPS)
    for chip in ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
)
