"""Tensor types whose dynamic sizes have names, so that a pass can prove two sizes equal."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar, cast

from anychip.core.records import replace

_Size = TypeVar("_Size")
_TORCH_NAMES = {"bool": "i1", "u8": "ui8", "c64": "complex<f32>"} | {f"i{n}": f"si{n}" for n in (8, 16, 32, 64)}
_OUR_NAMES = {theirs: ours for ours, theirs in _TORCH_NAMES.items()}


@dataclass(frozen=True)
class Product:
    """A dynamic size: a number times named sizes."""

    factor: int
    names: tuple[str, ...]

    def __mul__(self, other: "Dim") -> "Dim":
        factor, names = parts(other)
        return make_dim(self.factor * factor, self.names + names)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: "Dim") -> "Dim":
        return _exact_quotient(self, divisor)

    def __rfloordiv__(self, dividend: "Dim") -> "Dim":
        return _exact_quotient(dividend, self)

    def __str__(self) -> str:
        return "*".join([str(self.factor)] * (self.factor != 1) + list(self.names))


Dim = int | Product
Shape = tuple[Dim, ...]


def make_dim(factor: int, names: Iterable[str]) -> Dim:
    ordered = tuple(sorted(names))
    return Product(factor, ordered) if factor and ordered else factor


def parts(dim: Dim) -> tuple[int, tuple[str, ...]]:
    return (dim, ()) if isinstance(dim, int) else (dim.factor, dim.names)


def value_of(dim: Dim, sizes: Mapping[str, _Size]) -> _Size:
    """The sizes may be symbols, such as a kernel's values, that have *."""
    factor, names = parts(dim)
    return cast(_Size, math.prod((cast(int, sizes[name]) for name in names), start=factor))


def parse_dim(text: str) -> Dim:
    return product(int(part) if part.isdigit() else Product(1, (part,)) for part in text.strip().split("*"))


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def quotient(dim: Dim, divisor: Dim) -> Dim | None:
    """`dim / divisor`, or `None` unless the division is known to be exact."""
    (factor, names), (by, by_names) = parts(dim), parts(divisor)
    if not by or factor % by or Counter(by_names) - Counter(names):
        return None
    return make_dim(factor // by, (Counter(names) - Counter(by_names)).elements())


def _exact_quotient(dim: Dim, divisor: Dim) -> Dim:
    if (found := quotient(dim, divisor)) is None:
        raise ArithmeticError(f"{dim} is not known to be a multiple of {divisor}")
    return found


def total(a: Dim, b: Dim) -> Dim | None:
    """`a + b`, or `None` unless the sum is itself a product."""
    (first, names), (second, other_names) = parts(a), parts(b)
    if first and second:
        return make_dim(first + second, names) if names == other_names else None
    return a if first else b


def dense_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((dim for dim in column if dim != 1), 1) for column in columns)


@dataclass(frozen=True)
class TensorType:
    """A tensor's shape and element type."""

    shape: Shape
    dtype: str

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def shaped(self, *shape: Dim) -> "TensorType":
        return replace(self, shape=shape)

    def of(self, dtype: str) -> "TensorType":
        return replace(self, dtype=dtype)

    def _sizes(self) -> list[str]:
        return [str(dim) if isinstance(dim, int) else "?" for dim in self.shape]

    def torch(self) -> str:
        return f"!torch.vtensor<[{','.join(self._sizes())}],{_TORCH_NAMES.get(self.dtype, self.dtype)}>"

    def builtin(self) -> str:
        element = {"bool": "i1", "u8": "i8", "c64": "complex<f32>"}.get(self.dtype, self.dtype)
        return f"tensor<{'x'.join([*self._sizes(), element])}>"


def parse_torch_type(text: str) -> tuple[list[str], str] | None:
    """The sizes, each a number or "?", and the dtype."""
    if not text.startswith("!torch.vtensor<["):
        return None
    sizes, _, dtype = text.removeprefix("!torch.vtensor<[").removesuffix(">").partition("],")
    return sizes.split(",") if sizes else [], _OUR_NAMES.get(dtype, dtype)
