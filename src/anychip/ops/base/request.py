"""An op's request to a kernel: a site, with the tensors that are its buffers and the values of its sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from anychip.core.shapes import Dim, TensorType, dense_strides, parts
from anychip.kernels import sites

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op

# A tensor of the program. It has the methods that a definition may use, and `value`, `of` and `window` besides.
Operand = Any
AXES = ("batch", "head", "row", "column")


@dataclass(frozen=True)
class Request:
    """One way in which a kernel could do an op."""

    site: sites.Site | sites.Call
    buffers: Mapping[str, Operand | None]
    sizes: Mapping[str, Dim]
    into: Operand | None = None  # the kernel changes this in place, and it is the result
    also: tuple["Op", ...] = ()  # other ops that the kernel does. Their results follow this op's.
    before: tuple["Stage", ...] = ()
    repacked: Mapping[str, Operand] = field(default_factory=dict)  # to repack in place of a buffer, for a `Layout`
    # For a size that no tensor has yet: the size that it follows from, and a function that computes it from that.
    formulas: Mapping[str, tuple[str, Callable[[Any], Any]]] = field(default_factory=dict)
    rows: sites.Band | None = None  # the only calls that it is launched in, by the size of that name


@dataclass(frozen=True)
class Stage:
    """A launch whose result and scratch buffer the following launches read, by the names in `provides`."""

    request: Request
    result: TensorType
    provides: tuple[str, ...]


def describe(sizes: Mapping[str, Dim]) -> dict[str, sites.Size]:
    """Each size as a kernel may know it at compile time."""
    return {
        name: sites.Size(dim) if isinstance(dim, int) else sites.Size(None, parts(dim)[0])
        for name, dim in sizes.items()
    }


def strided(name: str, x: Operand, sizes: dict[str, Dim], gaps: bool = False) -> Operand:
    """The buffer that `x`, which has four axes, is a view of. Its offset and its strides are added to `sizes`.

    A row is dense, unless the kernel can skip `gaps` in it.
    """
    base, offset, strides = x.window()
    if not gaps and strides[3] != 1:
        base, offset, strides = x, 0, dense_strides(x.shape)
    axes = zip(AXES[: 4 if gaps else 3], x.shape, strides, strict=False)
    sizes |= {f"{name}_offset": offset} | {f"{name}_{axis}": 0 if n == 1 else step for axis, n, step in axes}
    return base.to("i8") if x.dtype == "bool" else base
