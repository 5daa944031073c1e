"""The `Target`: the capabilities of one kind of hardware, for the compiler and the runtime."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from anychip.core.records import replace

STACK_BYTES = 1 << 20  # that one dispatch may use on a CPU


@dataclass(frozen=True)
class KernelFamily:
    """A kind of kernel. A subclass's fields are what its kernels must know about the hardware."""

    name: ClassVar[str]  # under which its kernels register
    package: ClassVar[str]  # which is imported, with its modules, so that they do


@dataclass(frozen=True)
class VectorUnit(KernelFamily):
    """A CPU's vector registers."""

    name, package = "vector", "anychip.kernels.vector"

    lanes: int  # f32 values in one register
    registers: int
    bf16_dot: bool = False  # one instruction adds the products of two pairs of bf16 values to each lane
    integer_dot: Literal["pairs", "unsigned bytes", "bytes"] | None = None  # likewise: vpmaddwd, vpdpbusd, sdot


@dataclass(frozen=True)
class TritonChip(KernelFamily):
    """A GPU as Triton names it."""

    name, package = "triton", "anychip.kernels.triton"

    backend: str
    arch: int | str
    warp_size: int
    shared_memory: int  # bytes that one block may use, on every card that runs this target's code

    @property
    def is_amd(self) -> bool:
        """Whether the chip is AMD's. Any other is NVIDIA's."""
        return self.backend == "hip"


@dataclass(frozen=True)
class Spirv(KernelFamily):
    """Any device that runs shaders. The defaults are what every one has."""

    name, package = "spirv", "anychip.kernels.spirv"

    max_threads: int = 128  # in a workgroup
    shared_memory: int = 1 << 14  # bytes
    subgroup: int = 0  # the size that a shader asks for, if it uses subgroup operations
    tile: int = 0  # the side of the cooperative matrices that a subgroup multiplies
    integer_dot: bool = False  # one instruction adds the products of four pairs of int8 values


def subgroup_feature(size: int) -> str:
    """The feature of a device on which a shader can ask for subgroups of that size, and shuffle in them."""
    return f"subgroupsOf{size}"


def matrix_feature(tile: int, dtype: str) -> str:
    """The feature of a device that multiplies cooperative matrices of that side and type, into f32."""
    return f"cooperativeMatrix{tile}x{tile}x{tile}{dtype}"


@dataclass(frozen=True)
class Loops:
    """How our own plain loops run here, and which dispatches they take over from IREE's code generator by default."""

    takes: Literal["all", "all but contractions", "gathers"]
    threads: int  # in a workgroup
    batch: int  # elements for a workgroup at a time
    translation: str = ""  # tells IREE to lower the code as it stands
    max_workgroups: int = 65535  # as Vulkan allows along one axis. Beyond it, each workgroup takes several turns.
    block: int = 1  # a thread computes a square of this side in a large product
    counted: bool = False  # the module reports how many steps its threads take, which some drivers limit
    softmaxes: bool = False  # it takes those too, long sums, and slices of computed values
    relaxed: bool = False  # the driver may reorder arithmetic on floats, and read subnormal ones as zero
    narrow: bool = False  # indices have 32 bits

    @staticmethod
    def on_gpu(takes: Literal["all", "all but contractions", "gathers"], pipeline: str, threads: int) -> "Loops":
        info = f"pipeline = #iree_gpu.{pipeline}<BaseLowering> workgroup_size = [{threads}, 1, 1]"
        translation = f"#iree_codegen.translation_info<{info}>"
        shaders = pipeline == "spirv_pipeline"
        return Loops(takes, threads, threads, translation, relaxed=shaders, narrow=shaders)


@dataclass(frozen=True)
class Target:
    """One kind of hardware that a backend builds for. Passes and kernels ask it for capabilities, not for its name."""

    name: str  # as users write it: "cuda:sm_90"
    requires: frozenset[str] = frozenset()  # features that a device must report before this code is started on it
    rank: int = 0  # among the targets that a device can run, the highest wins
    kernels: tuple[KernelFamily, ...] = ()  # the families that it takes, in order of preference
    lacks: frozenset[str] = frozenset()  # element types that the code generator has no arithmetic for
    only_for: str | None = None  # its backend's bare name includes it only for models that multiply in this type
    plain: bool = False  # on the plain path, which has no kernels: slow, and the least likely to fail

    @property
    def vectors(self) -> VectorUnit | None:
        return next((family for family in self.kernels if isinstance(family, VectorUnit)), None)

    @property
    def triton(self) -> TritonChip | None:
        return next((family for family in self.kernels if isinstance(family, TritonChip)), None)

    @property
    def shaders(self) -> Spirv | None:
        return next((family for family in self.kernels if isinstance(family, Spirv)), None)

    @property
    def backend(self) -> str:
        return self.name.partition(":")[0]

    @property
    def has_plain_path(self) -> bool:
        """Whether `as_plain` gives other code, which is tried when the usual code fails to build or is wrong."""
        return bool(self.kernels)

    def as_plain(self) -> Self:
        return replace(self, plain=True)


@dataclass(frozen=True, kw_only=True)
class IreeTarget(Target):
    """A target whose code IREE generates. On its plain path, all loops are our own."""

    flags: tuple[str, ...]  # for iree-compile
    loops: Loops
    relaxed_floats: bool = False  # its SPIR-V has to ask the driver to honour NaNs and infinities
    matrix_units: bool = True  # whether IREE's own code may use them
    workspace: bool = False  # the runtime keeps the memory for intermediate values from call to call
    replays: bool = False  # its backend has a `Recorder`, so its modules get launch plans
    standalone: bool = False  # and those plans run without IREE's driver
    queued_allocations: bool = True  # a call's buffers are allocated in the order of the device's queue
    queue_waits: bool = True  # a submission may wait in the queue for an earlier one
    empty_bindings: bool = True  # a dispatch may be given a buffer of no bytes
    flushing: Literal["mxcsr", "fpcr"] | None = None  # the register in which IREE's runtime turns subnormal floats off

    @property
    def has_plain_path(self) -> bool:
        return bool(self.kernels or self.loops.takes != "all")

    def as_plain(self) -> Self:
        return replace(self, plain=True, workspace=False, loops=replace(self.loops, takes="all"))
