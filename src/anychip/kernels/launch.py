"""What a kernel answers when it is offered a site."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from anychip.kernels.sites import Attention
from anychip.weights.layouts import Layout

# A formula gets the site's sizes by name, as integers or as symbols, and may use only +, -, * and //.
Sizes = Mapping[str, Any]


@dataclass(frozen=True)
class VectorCode:
    """An MLIR function in parts. It takes a `!stream.binding` for each buffer, then an `index` per size."""

    arguments: str
    head: str  # all the ops of the stream dialect
    given: tuple[tuple[str, str], ...]  # the name and type of each value that the body takes from those two
    body: str

    @property
    def text(self) -> str:
        return f"({self.arguments}) {{\n{self.head}\n{self.body}\nreturn\n}}"


@dataclass(frozen=True)
class Ptx:
    """One PTX entry, named like its launch: a pointer for each buffer, then a 32-bit integer per size."""

    text: str
    threads: int
    shared_memory: int
    cubin: bytes = b""  # where just one chip runs it, the driver is spared the seconds that assembling takes
    waits: bool = False  # it may start before the previous kernel ends, since it waits for that itself

    @property
    def image(self) -> bytes:
        return self.cubin or self.text.encode()


@dataclass(frozen=True)
class CodeObject:
    """One kernel for an AMD GPU, with the parameters of a `Ptx`. Its shared memory is static."""

    text: str  # its assembly
    threads: int
    shared_memory: int
    data: bytes


@dataclass(frozen=True)
class Steps:
    """The most turns that a thread's loops take: `fixed`, and `more` for `every` so many of a size that is passed."""

    fixed: int
    size: str | None = None
    more: int = 0
    every: int = 1


@dataclass(frozen=True)
class ShaderCode:
    """The body of an MLIR function, which reads its buffers and sizes through IREE's `hal.interface` ops."""

    text: str
    layout: str
    threads: int
    steps: Steps


@dataclass(frozen=True)
class Launch:
    """Code for one site. Its buffers are `inputs`, then the result, then the scratch buffer if it asks for one."""

    kernel: str  # what `anychip inspect` shows: "triton.matmul"
    config: str  # and beside it: "128x256x64, 8 warps, 3 stages"
    name: str  # the symbol; launches with the same name have the same code
    code: VectorCode | Ptx | CodeObject | ShaderCode
    inputs: tuple[str, ...]
    sizes: tuple[str, ...]  # passed at run time
    grid: Callable[[Sizes], tuple[Any, Any, Any]]
    scratch: Callable[[Sizes], Any] | None = None  # bytes, uninitialised; a later launch may read them
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # for inputs that must be weights, repacked


@dataclass(frozen=True)
class Declined:
    """The op falls back to IREE's own code."""

    reason: str


EMPTY = Declined("one of its dimensions is zero")
MAX_EXTENT = 2**31 - 2**16 - 1  # a GPU indexes an axis with 32 bits, and steps up to a block past its end
LONGEST_CHAIN = 32768  # products that a kernel may add up one after another, as cuBLAS and cuDNN do


def is_long(terms: int | None, dtype: str) -> bool:
    """Whether the rounding in one chain of that many products could show in the result. `None` is any number."""
    return terms is None or terms > (LONGEST_CHAIN // 8 if dtype == "f32" else LONGEST_CHAIN)


def decline_long_window(terms: int) -> Declined | None:
    return Declined(f"a sum of {terms} products would round too much") if terms > LONGEST_CHAIN else None


def decline_attention(site: Attention, widest: float, widest_value: float) -> Declined | None:
    """What no attention kernel takes, and heads wider than this one's."""
    if 0 in (site.heads, site.kv_heads, site.head_size, site.value_size):
        return EMPTY
    if site.heads % site.kv_heads:
        return Declined(f"{site.heads} query heads do not divide among {site.kv_heads} key and value heads")
    for width, limit in ((site.head_size, widest), (site.value_size, widest_value)):
        if width > limit:
            return Declined(f"heads of up to {limit} elements are covered, not of {width}")
    if site.mask not in (None, "bool", "f16", "bf16", "f32"):
        return Declined(f"the mask may be bool, f16, bf16 or f32, not {site.mask}")
    return None


# Configurations of a site, by name. Each gives `None` if it does not fit the chip.
Candidates = dict[str, Callable[[], Launch | None]]
