"""One way to run a site, as plain values that Triton's compiler and its interpreter can both be given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from anychip.core.target import TritonChip
from anychip.kernels.launch import MAX_EXTENT, Declined, Sizes
from anychip.kernels.sites import Size
from anychip.weights.layouts import Layout

PROCESSORS = 132  # the most that a Hopper card has; near enough for the other large cards
_LONG_CHAIN = 192
Constant = bool | int | float | str | tuple[int, ...] | None


@dataclass(frozen=True)
class KernelPlan:
    """One configuration of a Triton kernel for one site.

    Between them, `buffers`, `sizes` and `constants` name every parameter of the kernel.
    """

    kernel: str  # both a module of `sources` and the function in it
    config: str
    buffers: Mapping[str, str | None]  # element types, inputs before results; `None` for a buffer that the site lacks
    sizes: Mapping[str, Size]
    constants: Mapping[str, Constant]
    warps: int
    stages: int
    programs: Callable[[Sizes], Any]  # grids are flat, because y and z stop at 65535
    second_result: Callable[[Sizes], Any] | None = None  # its bytes. It is the last buffer, and the launch's scratch.
    cluster: int = 1  # programs that run at the same time, and may wait for each other
    registers: int | None = None  # the most for a thread, so that more programs fit on a processor
    keeps_card: bool = False  # the next kernel is not launched until this one's main loop ends
    by_warp: bool = False  # without wgmma
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    function: Any = None  # a user's, in place of the one in `sources`
    generated: bool = False  # `function` is ours, and rounds after each op that it is given
    results: tuple[str, ...] = ("out",)  # among the buffers
    reads: Mapping[str, str] = field(default_factory=dict)  # the site's buffer for a parameter, if it has another name

    @property
    def in_gluon(self) -> bool:
        return self.kernel.startswith("hopper_")

    def count_programs(self, sizes: Sizes) -> Any:
        """The grid's length. `sizes` need hold only those that are passed at run time."""
        return self.programs(self._with_known(sizes))

    def second_bytes(self, sizes: Sizes) -> Any:
        return self.second_result(self._with_known(sizes)) if self.second_result else 0

    def _with_known(self, sizes: Sizes) -> Sizes:
        return {**sizes, **{name: size.value for name, size in self.sizes.items() if size.value is not None}}


def source(kernel: str) -> Any:
    """The Triton function. Importing it imports Triton."""
    return getattr(import_module(f"anychip.kernels.triton.sources.{kernel}"), kernel)


def check_extents(**extents: int | None) -> Declined | None:
    for name, extent in extents.items():
        if extent == 0:
            return Declined(f"there is nothing to compute: {name} is 0")
        if extent is not None and extent > MAX_EXTENT:
            return Declined(f"{name} is {extent}, too many for a 32-bit index")
    return None


def is_hopper(chip: TritonChip) -> bool:
    """Whether the chip has wgmma and the tensor memory accelerator (TMA)."""
    return chip.arch == 90


def is_rdna(chip: TritonChip) -> bool:
    """Whether it is one of AMD's chips for graphics. A wave of those has a quarter of a CDNA wave's registers."""
    return chip.is_amd and chip.warp_size == 32


def precision(dtype: str, tf32: bool, depth: int | None, chip: TritonChip) -> str:
    """How `products.multiply` works, for sums of `depth` products.

    Few of AMD's chips have TF32. Split products pay only on Hopper: code for sm_80 also runs on cards whose tensor
    cores are slow. Three TF32 products are as accurate as one chain of f32 products only if that is long.
    """
    if tf32 and not chip.is_amd:
        return "tf32"
    if dtype != "f32" or not is_hopper(chip):
        return "ieee"
    return "tf32x3" if depth and depth >= _LONG_CHAIN else "bf16x6"
