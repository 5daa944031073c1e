"""A kernel's answer to a site: a `Launch`, or `Declined`. A file keeps users' kernels, so code has wire names."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, field

from anychip.kernels.sites import Attention
from anychip.weights.layouts import Layout
from anychip.weights.packing import Packing

# A formula gets the site's sizes by name, as integers or as symbols, and may use only +, -, * and //.
Sizes = Mapping[str, Any]


class VectorCode(Struct, frozen=True, tag="vector"):
    """An MLIR function in parts. It takes a `!stream.binding` for each buffer, then an `index` per size."""

    arguments: str = field(name="arguments")
    head: str = field(name="head")  # all the ops of the stream dialect
    # The name and type of each value that the body takes from those two.
    given: tuple[tuple[str, str], ...] = field(name="given")
    body: str = field(name="body")

    @property
    def text(self) -> str:
        return f"({self.arguments}) {{\n{self.head}\n{self.body}\nreturn\n}}"


class Ptx(Struct, frozen=True, tag="ptx"):
    """One PTX entry, named like its launch: a pointer for each buffer, then a 32-bit integer per size."""

    text: str = field(name="text")
    threads: int = field(name="threads")
    shared_memory: int = field(name="shared_memory")
    # Where just one chip runs it, the driver is spared the seconds that assembling takes.
    cubin: bytes = field(name="cubin", default=b"")
    # It may start before the previous kernel ends, since it waits for that itself.
    waits: bool = field(name="waits", default=False)

    @property
    def image(self) -> bytes:
        return self.cubin or self.text.encode()


class CodeObject(Struct, frozen=True, tag="hsaco"):
    """One kernel for an AMD GPU, with the parameters of a `Ptx`. Its shared memory is static."""

    text: str = field(name="text")  # its assembly
    threads: int = field(name="threads")
    shared_memory: int = field(name="shared_memory")
    data: bytes = field(name="data")


class TripCount(Struct, frozen=True):
    """The most turns that a thread's loops take: `fixed`, and `more` for `every` so many of a size that is passed."""

    fixed: int = field(name="fixed")
    size: str | None = field(name="size", default=None)
    more: int = field(name="more", default=0)
    every: int = field(name="every", default=1)
    others: tuple[str, ...] = field(name="others", default=())  # sizes that count as `size` does


class ShaderCode(Struct, frozen=True, tag="shader"):
    """The body of an MLIR function, which reads its buffers and sizes through IREE's `hal.interface` ops."""

    text: str = field(name="text")
    layout: str = field(name="layout")
    threads: int = field(name="threads")
    steps: TripCount = field(name="steps")
    subgroup: int = field(name="subgroup", default=0)  # the size that it needs, if any


KernelCode = VectorCode | Ptx | CodeObject | ShaderCode


@dataclass(frozen=True)
class Launch:
    """Code for one site. Its buffers are `inputs`, then the results, then the scratch buffer if it asks for one."""

    kernel: str  # what `anychip inspect` shows: "triton.matmul"
    config: str  # and beside it: "128x256x64, 8 warps, 3 stages"
    name: str  # the symbol; launches with the same name have the same code
    code: KernelCode
    inputs: tuple[str, ...]
    sizes: tuple[str, ...]  # passed at run time
    grid: Callable[[Sizes], tuple[Any, Any, Any]]
    scratch: Callable[[Sizes], Any] | None = None  # bytes, uninitialised; a later launch may read them
    layouts: Mapping[str, Layout] = dataclasses.field(default_factory=dict)  # for inputs that must be weights, repacked
    results: int = 1
    dims: Mapping[str, Any] = dataclasses.field(
        default_factory=dict
    )  # sizes that a user's kernel names, from its shapes


@dataclass(frozen=True)
class Declined:
    """The op falls back to IREE's own code."""

    reason: str


class DeclinedError(Exception):
    """Declines from deep inside a kernel's generator."""


EMPTY = Declined("one of its dimensions is zero")
MAX_EXTENT = 2**31 - 2**16 - 1  # a GPU indexes an axis with 32 bits, and steps up to a block past its end
TOO_MANY_ELEMENTS = (
    f"A tensor has more than {MAX_EXTENT:,} elements, which is too many for this GPU code's 32-bit indices"
)
MAX_CHAIN = 32768  # products that a kernel may add up one after another, as cuBLAS and cuDNN do
_MAX_CODES = 1 << 17  # the products of so many pairs of int8 values cannot overflow 32 bits


def is_long(terms: int | None, dtype: str) -> bool:
    """Whether the rounding in one chain of that many products could show in the result. `None` is any number."""
    return terms is None or terms > (MAX_CHAIN // 8 if dtype == "f32" else MAX_CHAIN)


def decline_long_window(terms: int) -> Declined | None:
    return Declined(f"a sum of {terms} products would round too much") if terms > MAX_CHAIN else None


def decline_overflow(packing: Packing | None, terms: int) -> Declined | None:
    integers = packing is not None and packing.rounds and packing.element == "int8"
    return Declined("its sums of integers could overflow") if integers and terms > _MAX_CODES else None


def decline_attention(site: Attention, max_head_size: float, max_value_size: float) -> Declined | None:
    """Decline what no attention kernel takes, and heads wider than this one's."""
    if 0 in (site.heads, site.kv_heads, site.head_size, site.value_size):
        return EMPTY
    if site.heads % site.kv_heads:
        return Declined(f"{site.heads} query heads do not divide among {site.kv_heads} key and value heads")
    for width, limit in ((site.head_size, max_head_size), (site.value_size, max_value_size)):
        if width > limit:
            return Declined(f"heads of up to {limit} elements are covered, not of {width}")
    return None


# Configurations of a site, by name. Each gives `None` if it does not fit the chip.
Candidates = dict[str, Callable[[], Launch | None]]
