"""Seeded tensors for checking code: they follow from a name and a shape, and are the same on every machine.

A file stores PyTorch's answers for them, so their values are part of the file format and must never change.
"""

import functools
import math
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xxhash

from anychip.core.dtypes import FLOATS, NUMPY, Array
from anychip.core.program import Derivation, Program, Source
from anychip.core.records import replace
from anychip.weights import derivations
from anychip.weights.packing import Packing, unpack

EXPERTS = "experts of "  # and then their number, at the end of the name of an input that chooses among them
_PERIOD = 65_521  # a prime, so that the rows of a matrix differ
_CODE_SPREAD = {"int4": 6.5, "int8": 74.0, "fp8": 90.0, "fp4": 2.9}
# No ratio of two of these lies halfway between two int8 or fp8 codes, so every backend rounds them alike.
_PRIMES = [n for n in range(37, 256) if n != 127 and all(n % divisor for divisor in range(2, 16))]


@functools.cache
def _bits() -> Array:
    """SplitMix64. NumPy's own generators may change between its releases."""
    x = np.arange(1, _PERIOD + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x >> np.uint64(33)).astype(np.int64)


def _start(name: str) -> int:
    return xxhash.xxh32_intdigest(name.encode()) % _PERIOD


def _repeated(period: Array, name: str, shape: tuple[int, ...]) -> Array:
    return np.resize(np.roll(period, -_start(name)), shape)


def _uniform() -> Array:
    """Values from -1 to 1, in steps that f16 and bf16 both hold."""
    return np.asarray((_bits() % 255 - 127) / 128)


def _near_one() -> Array:
    return np.asarray((_bits() % 128 + 64) / 128)


def _power_of_two(number: float) -> float:
    """A power of two within a factor of 1.5. `frexp` is exact, where a logarithm may differ between machines."""
    return math.ldexp(1.0, math.frexp(number * 0.75)[1])


def shared_by_layers(text: str) -> str:
    """A name that is the same for the repeats of a layer, which share their seeded values, and so their memory."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", text)


_in_use: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()  # the buffers of all `Sources`


class Sources:
    """Seeded values for a module's tensors. They are windows on a few buffers, however large the model is."""

    def __init__(self) -> None:
        self._buffers: dict[object, Array] = {}

    def __call__(self, source: Source) -> Array:
        name, shape = shared_by_layers(source.names[0]), source.shape
        if source.dtype not in FLOATS:  # zero is an index of every table, and a mask of ones hides nothing
            return np.full(shape, source.dtype in ("bool", "c64"), NUMPY[source.dtype])
        if name.endswith(("bias", "mean")):
            values, scale = _uniform, 0.25
        elif len(shape) < 2:
            values, scale = _near_one, 1.0
        else:
            values, scale = _uniform, _power_of_two(math.sqrt(3 / max(math.prod(shape[1:]), 1)))
        key, start = (values, scale, source.dtype), _start(name)
        end = start + math.prod(shape)
        if (buffer := _in_use.get(key)) is None or len(buffer) < end:
            period = (values() * scale).astype(NUMPY[source.dtype])
            buffer = _in_use[key] = np.concatenate([period] * (end // _PERIOD + 2))
        self._buffers[key] = buffer
        return buffer[start:end].reshape(shape)


class Weights:
    """Seeded values for a program's weights. `constant` gives the sources that the file holds."""

    def __init__(self, program: Program, constant: Callable[[str], Array]):
        self._program, self._constant, self._sources = program, constant, Sources()

    def source(self, name: str) -> Array:
        source = self._program.sources[name]
        return self._constant(name) if source.constant else self._sources(source)

    def __call__(self, derivation: Derivation) -> Array:
        if derivation.transform != "quantize":
            return derivations.WeightBuilder(self.source)(derivation)
        options = dict(derivation.options)
        part, (matrix,) = options.pop("part"), derivation.inputs
        return _part(shared_by_layers(matrix.source_names()[0]), part, Packing(**options), matrix.shape)

    def in_f32(self, derivation: Derivation) -> Array:
        """The same values, with no copy in 16 bits where the derivation only moves them."""
        if any(self._program.sources[name].constant for name in derivation.source_names()) or not _only_moves(
            derivation
        ):
            return self(derivation)
        sources = self._program.sources
        make = derivations.WeightBuilder(lambda name: self._sources(replace(sources[name], dtype="f32")))
        return make(derivations.in_f32(derivation))

    def identity(self, derivation: Derivation) -> str:
        """A key that is equal for derivations that give equal weights."""
        has_constants = any(self._program.sources[name].constant for name in derivation.source_names())
        return repr(derivation) if has_constants else shared_by_layers(repr(derivation))


def _only_moves(derivation: Derivation) -> bool:
    moves = derivation.transform in ("source", "transpose", "reshape", "concatenate")
    return moves and derivation.dtype in ("f16", "bf16") and all(map(_only_moves, derivation.inputs))


def _part(name: str, part: str, packing: Packing, matrix: tuple[int, ...]) -> Array:
    """One part of a seeded quantized weight.

    The codes are seeded directly. Rounding a seeded matrix is slow, and would give every row the same scale.
    """
    dtype, shape = packing.parts(matrix)[part]
    if part == "codes":
        octets = _bits() & (0xFE if packing.element == "fp8" else 0xFF)  # which leaves out fp8's NaN
        return _repeated(octets.astype(np.uint8), name, (shape[0], 4 * shape[1])).view("<i4")
    if part == "sums":
        sums: Array = unpack(_part(name, "codes", packing, matrix), packing).sum(1, dtype=np.float64)
        return sums.astype(np.int32)
    if part == "zeros":
        return _repeated((_bits() % 16 - 8).astype(np.int8), name + part, shape)
    scale = _power_of_two(1 / math.sqrt(math.prod(matrix[1:])) / _CODE_SPREAD[packing.element])
    return _repeated((_near_one() * scale).astype(NUMPY[dtype]), name + part, shape)


def _for_rounding(axes: Callable[[int], int]) -> Callable[[str, str, tuple[int, ...]], Array]:
    """A maker of inputs that are to be rounded.

    The first `axes(rank)` axes count the rows or images that have a scale each. Neighbours differ in size.
    """

    def make(name: str, dtype: str, shape: tuple[int, ...]) -> Array:
        sizes = np.take(_PRIMES, _bits() % len(_PRIMES)) / 4.0 ** (_bits() // 64 % 3) / 128
        values = _repeated(np.where(_bits() // 4096 % 2, sizes, -sizes).astype(np.float32), name, shape)
        rows = values.reshape(math.prod(shape[: axes(len(shape))]), -1)
        rows *= np.resize(np.array([1, 2, 0.5], np.float32), (len(rows), 1))
        return values.astype(NUMPY[dtype])

    return make


def _ordinary(name: str, dtype: str, shape: tuple[int, ...]) -> Array:
    period: Any = _bits() % 8 > 0 if dtype == "bool" else (_bits() / 2**30 - 1) * 1.75
    return _repeated(period.astype(NUMPY[dtype]), name, shape)


_OPERANDS: Mapping[str, Callable[[str, str, tuple[int, ...]], Array]] = {
    "rows": _for_rounding(lambda rank: rank - 1),
    "images": _for_rounding(lambda rank: 1),
    "multipliers": lambda name, dtype, shape: _repeated((4.0 ** (_bits() % 2)).astype(NUMPY[dtype]), name, shape),
}


def operand(name: str, dtype: str, shape: tuple[int, ...]) -> Array:
    """An input of an isolated op. One that is to be rounded has a name that ends in `:rows` or `:images`."""
    if (role := name.rpartition(":")[2]).startswith(EXPERTS):
        return _repeated((_bits() % int(role.removeprefix(EXPERTS))).astype(NUMPY[dtype]), name, shape)
    return _OPERANDS.get(role, _ordinary)(name, dtype, shape)
