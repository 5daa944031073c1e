"""Make a weight from a checkpoint's tensors, by its derivation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from anychip.core.dtypes import NUMPY, Array, is_float
from anychip.core.program import STORED, Derivation
from anychip.core.records import replace
from anychip.errors import ArtifactError, WeightsError
from anychip.weights.packing import PackedWeight, Packing, nearest

_MAX_LOST = 2**-8  # of a weight, by a cast. bf16 loses less, and f16 loses more only below its normal range.


def _concatenate(*parts: Array) -> Array:
    return np.concatenate(parts)


def _arithmetic(function: np.ufunc) -> Callable[..., Array]:
    """A transform on two inputs, or on one and the option `number`."""
    return lambda x, y=None, number=None: function(x, x.dtype.type(number) if y is None else y)


# Each is rounded exactly as IEEE 754 says, so that every machine makes the same weights.
_TRANSFORMS: dict[str, Callable[..., Array]] = {
    "concatenate": _concatenate,
    "swap_halves": lambda x: np.roll(x, len(x) // 2, 0),
    "transpose": np.transpose,
    "reshape": lambda x, shape: x.reshape(shape),
    "pad": lambda x, shape: np.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)]),
    "cast": np.asarray,
    "add": _arithmetic(np.add),
    "subtract": _arithmetic(np.subtract),
    "multiply": _arithmetic(np.multiply),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "scale_rows": lambda x, factors: x * factors.reshape(-1, *[1] * (x.ndim - 1)),
}
_MOVES = ("concatenate", "swap_halves", "transpose", "reshape", "pad")  # they give the same before widening as after


class WeightBuilder:
    """Makes weights from the tensors that `source` gives by name. The parts of a quantized one share one rounding."""

    def __init__(self, source: Callable[[str], Array]):
        self._source = source
        self._last: tuple[object, PackedWeight] | None = None

    def __call__(self, derivation: Derivation) -> Array:
        """The weight, row-major in meaning but possibly a strided view of its source."""
        if derivation.transform == "source":
            return _convert(self._source(derivation.options["name"]), derivation)
        if derivation.transform == STORED:
            raise unrepeatable(derivation)
        if derivation.transform == "quantize":
            return self._quantized(derivation)
        if derivation.transform not in _TRANSFORMS:
            raise ArtifactError(
                f"This file makes a weight by the step {derivation.transform!r}, which needs a newer anychip."
            )
        inputs = [self(part) for part in derivation.inputs]
        with _trusting(derivation):
            made = _TRANSFORMS[derivation.transform](*inputs, **derivation.options)
        converted = _convert(made, derivation)
        if derivation.transform == "cast" and np.linalg.norm(converted - made) > _MAX_LOST * np.linalg.norm(made):
            name = derivation.source_names()[0]
            raise WeightsError(f"{name}, once scaled, is too small for {derivation.dtype}. Compile with bf16 or f32.")
        return converted

    def _quantized(self, derivation: Derivation) -> Array:
        packing = {name: value for name, value in derivation.options.items() if name != "part"}
        if (last := self._last) is None or last[0] != (derivation.inputs, packing):
            last = self._last = None  # so that two never coexist
            blocks = [block for part in derivation.inputs for block in self._rows(part)]
            with _trusting(derivation):
                packed = nearest(blocks, Packing(**packing))
                require_finite(packed.parts["scales"], derivation.source_names())
                last = self._last = (derivation.inputs, packing), packed
        with _trusting(derivation):
            part = last[1].parts[derivation.options["part"]]
        return _convert(part, derivation)

    def _rows(self, derivation: Derivation) -> list[Array]:
        """The weight in blocks of rows. Rounding widens a few rows at a time, so no wide or joined copy is made."""
        if derivation.transform in _MOVES and all(part.dtype == derivation.dtype for part in derivation.inputs):
            blocks = [block for part in derivation.inputs for block in self._rows(part)]
            if derivation.transform == "concatenate":
                return blocks
            with _trusting(derivation):
                if len(blocks) > 1:
                    blocks = [np.concatenate(blocks, dtype=NUMPY[derivation.dtype])]
                return [_TRANSFORMS[derivation.transform](*blocks, **derivation.options)]
        if derivation.transform != "source":
            return [self(derivation)]
        tensor = self._source(derivation.options["name"])
        return [tensor if np.can_cast(tensor.dtype, NUMPY[derivation.dtype]) else _convert(tensor, derivation)]


def unrepeatable(derivation: Derivation) -> WeightsError:
    return WeightsError(
        f"This file's weights {derivation.options['why']}, which cannot be repeated on a float checkpoint."
        " Leave out weights=, or compile the other model."
    )


@contextmanager
def _trusting(derivation: Derivation) -> Iterator[None]:
    """The context of a transform that takes the file's word for its inputs and options."""
    try:
        with np.errstate(all="ignore"):  # as in PyTorch, a NaN in the weights gives a NaN in the result
            yield
    except (TypeError, ValueError, LookupError) as error:
        raise ArtifactError(
            f"This file's step {derivation.transform!r} is damaged: {error}. Compile it again."
        ) from error


def require_finite(weight: Array, names: Iterable[str]) -> None:
    if not np.isfinite(weight).all():
        raise WeightsError(
            f"{' or '.join(names)} has NaN or infinite values, which cannot be quantized. Repair it, or skip its layer."
        )


def in_f32(derivation: Derivation) -> Derivation:
    """The same weight, without the rounding to 16 bits."""
    if derivation.dtype not in ("f16", "bf16", "f64"):
        return derivation
    return (
        in_f32(derivation.inputs[0])
        if derivation.transform == "cast"
        else replace(derivation, dtype="f32", inputs=tuple(map(in_f32, derivation.inputs)))
    )


def _convert(tensor: Array, derivation: Derivation) -> Array:
    dtype = NUMPY[derivation.dtype]
    if np.can_cast(tensor.dtype, dtype) and is_float(tensor.dtype) == is_float(dtype):
        return tensor.astype(dtype, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = tensor.astype(dtype)
    name = derivation.source_names()[0]
    if not is_float(dtype):
        if not np.array_equal(converted, tensor):
            raise WeightsError(f"{name} has values that {derivation.dtype} cannot hold. Give it as {derivation.dtype}.")
    elif (np.isinf(converted) & np.isfinite(tensor)).any():
        raise WeightsError(
            f"{name} has values too large for {derivation.dtype}. Compile with a wider dtype, such as f32."
        )
    return converted
