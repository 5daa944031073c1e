"""The `Backend`: the one object through which anychip compiles for a kind of hardware, and finds its devices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from anychip.artifact.manifest import Binding, BuiltModule, Module, SiteChoice
from anychip.core.dtypes import Array
from anychip.core.program import Program
from anychip.core.target import Target
from anychip.runtime.device import Device
from anychip.weights.layouts import PLAIN, Layout

if TYPE_CHECKING:
    from anychip.kernels.timing import KernelTimer
    from anychip.kernels.tuning_table import TuningTable
    from anychip.lowering.custom.user_kernels import UserKernels


@dataclass(frozen=True)
class Build:
    """The slow part of a build, which may run on any thread."""

    generate: Callable[[], BuiltModule]
    inputs: list[object] | None = None  # all that `generate` reads, as JSON values, if its result may be cached


@dataclass(frozen=True)
class BuildOptions:
    """The user's choices for one build."""

    dump: Path | None = None  # a folder for what the build makes on its way
    tuning: "TuningTable | None" = None
    operators: "UserKernels | None" = None
    layouts: Mapping[str, Layout] | None = None  # in which other methods read weights. Reading the same saves a copy.
    weights: Callable[[str], Array] | None = None  # gives each by its name, if the file will hold them


class Backend(ABC):
    """A kind of hardware: its targets, its compiler and its devices.

    An entry point of the group `anychip.backends` names a subclass, under the backend's `name`.

    Its module is imported whenever a file names one of its targets, so `build` and `discover` import what they need.
    """

    name: ClassVar[str]  # each of its targets is called so, or so and ":chip"
    targets: ClassVar[Sequence[Target]]
    priority: ClassVar[int] = 0  # `device="auto"` tries the highest first. The CPU has 10, and CUDA 50.
    on_host: ClassVar[bool] = False  # its code runs on the host's processor, with no driver, and reads weights in place
    can_tune: ClassVar[bool] = False  # it has a `kernel_timer`

    @property
    def toolchain(self) -> str:
        """The installed release of what runs its code. Code that has another `Module.toolchain` is built again."""
        return ""

    def default_targets(self, arithmetic: Sequence[str]) -> Sequence[Target]:
        """The targets that its bare name stands for, given the types that the model multiplies in."""
        return [target for target in self.targets if target.name == self.name] or self.targets

    @abstractmethod
    def build(self, program: Program, target: Target, options: BuildOptions) -> Build:
        """Lower `program`, and say how its code is then generated. Either step may raise `CompileError`."""

    def built(
        self, target: Target, code: bytes, weights: Iterable[str], sites: Iterable[SiteChoice] = (), baked: bytes = b""
    ) -> BuiltModule:
        """The result of a build whose code reads `weights`, as dense arrays by their names.

        `baked` is what a compiler made of the code and `BuildOptions.weights` together. A device gets it as the weight
        `BAKED` when it runs the file's own weights. With any others it has only `code`.
        """
        bindings = tuple(Binding(name, name, PLAIN) for name in dict.fromkeys(weights))
        requires = tuple(sorted(target.requires))
        module = Module(target.name, requires, target.rank, self.toolchain, bindings, tuple(sites), plain=target.plain)
        return BuiltModule(module, code, baked=baked)

    @abstractmethod
    def discover(self) -> Sequence[Device]:
        """This machine's devices, by ordinal. If there are none, it raises `DeviceError` with the cause."""

    def kernel_timer(self, device: Device, target: Target, threads: int | None) -> "KernelTimer":
        """Opens `device` for `anychip.tune`, in a process of the tuner's own."""
        raise NotImplementedError

    def serves_torch(self, device_type: str, hip: bool) -> bool:
        """Whether its devices are PyTorch's of that type. `hip` says that PyTorch was built for ROCm."""
        return False
