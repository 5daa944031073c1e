"""What the compiler and the runtime need to know about one kind of hardware."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VectorUnit:
    """A CPU's vector registers."""

    lanes: int  # f32 values in one register
    registers: int


@dataclass(frozen=True)
class TritonChip:
    """A GPU as Triton names it."""

    backend: str
    arch: int | str
    warp_size: int
    shared_memory: int  # bytes that one block may use, on every card that runs this target's code


@dataclass(frozen=True)
class Target:
    """Passes and kernels ask for a capability, never for a backend's name."""

    name: str  # as users write it: "cuda:sm_90"
    flags: tuple[str, ...]  # for iree-compile
    requires: frozenset[str]  # features that a device must report before this code is started on it
    rank: int = 0  # among the targets that a device can run, the highest wins
    vectors: VectorUnit | None = None
    triton: TritonChip | None = None
    lacks: frozenset[str] = frozenset()  # element types that the code generator has no arithmetic for

    @property
    def backend(self) -> str:
        return self.name.partition(":")[0]
