"""Replay a recipe on a checkpoint's tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from anychip.core.dtypes import NUMPY, Array, is_float
from anychip.core.program import STORED, Derivation
from anychip.core.records import replace
from anychip.errors import ArtifactError, WeightsError
from anychip.weights.packing import Packed, Packing, nearest

_MOST_LOST = 2**-8  # of a weight, by a cast. bf16 loses less, and f16 loses more only below its normal range.


def _concatenate(*parts: Array) -> Array:
    return np.concatenate(parts)


def _arithmetic(function: np.ufunc) -> Callable[..., Array]:
    """On two inputs, or on one and the option `number`."""
    return lambda x, y=None, number=None: function(x, x.dtype.type(number) if y is None else y)


# Each is rounded exactly as IEEE 754 says, so that every machine makes the same weights.
_STEPS: dict[str, Callable[..., Array]] = {
    "concatenate": _concatenate,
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


class Maker:
    """Makes weights from the tensors that `source` gives by name. The parts of a quantized one share one rounding."""

    def __init__(self, source: Callable[[str], Array]):
        self._source = source
        self._last: tuple[object, Packed] | None = None

    def __call__(self, recipe: Derivation) -> Array:
        """The weight, row-major in meaning but possibly a strided view of its source."""
        if recipe.step == "source":
            return _convert(self._source(recipe.options["name"]), recipe)
        if recipe.step == STORED:
            raise unrepeatable(recipe)
        if recipe.step == "quantize":
            return self._quantized(recipe)
        if recipe.step not in _STEPS:
            raise ArtifactError(f"This file makes a weight by the step {recipe.step!r}, which needs a newer anychip.")
        inputs = [self(part) for part in recipe.inputs]
        with _trusting(recipe):
            made = _STEPS[recipe.step](*inputs, **recipe.options)
        converted = _convert(made, recipe)
        if recipe.step == "cast" and np.linalg.norm(converted - made) > _MOST_LOST * np.linalg.norm(made):
            name = recipe.source_names()[0]
            raise WeightsError(f"{name}, once scaled, is too small for {recipe.dtype}. Compile with bf16 or f32.")
        return converted

    def _quantized(self, recipe: Derivation) -> Array:
        packing = {name: value for name, value in recipe.options.items() if name != "part"}
        if (last := self._last) is None or last[0] != (recipe.inputs, packing):
            last = self._last = None  # so that two never coexist
            blocks = [block for part in recipe.inputs for block in self._rows(part)]
            with _trusting(recipe):
                for block in blocks:
                    require_finite(block, recipe.source_names())
                packed = Packed.joined([nearest(block, Packing(**packing)) for block in blocks])
                last = self._last = (recipe.inputs, packing), packed
        with _trusting(recipe):
            part = last[1].parts[recipe.options["part"]]
        return _convert(part, recipe)

    def _rows(self, recipe: Derivation) -> list[Array]:
        """The weight in blocks of rows. Rounding widens a few rows at a time, so no wide or joined copy is made."""
        if recipe.step == "concatenate" and all(part.dtype == recipe.dtype for part in recipe.inputs):
            return [block for part in recipe.inputs for block in self._rows(part)]
        if recipe.step != "source":
            return [self(recipe)]
        tensor = self._source(recipe.options["name"])
        return [tensor if np.can_cast(tensor.dtype, NUMPY[recipe.dtype]) else _convert(tensor, recipe)]


def unrepeatable(recipe: Derivation) -> WeightsError:
    return WeightsError(
        f"This file's weights {recipe.options['why']}, which cannot be repeated on a float checkpoint."
        " Leave out weights=, or compile the other model."
    )


@contextmanager
def _trusting(recipe: Derivation) -> Iterator[None]:
    """Around a step that takes the file's word for its inputs and options."""
    try:
        with np.errstate(all="ignore"):  # as in PyTorch, a NaN in the weights gives a NaN in the result
            yield
    except (TypeError, ValueError, LookupError) as error:
        raise ArtifactError(f"This file's step {recipe.step!r} is damaged: {error}. Compile it again.") from error


def require_finite(weight: Array, names: Iterable[str]) -> None:
    if not np.isfinite(weight).all():
        raise WeightsError(
            f"{' or '.join(names)} has NaN or infinite values, which cannot be quantized. Repair it, or skip its layer."
        )


def in_f32(recipe: Derivation) -> Derivation:
    """The same weight, without the rounding to 16 bits."""
    if recipe.dtype not in ("f16", "bf16", "f64"):
        return recipe
    return (
        in_f32(recipe.inputs[0])
        if recipe.step == "cast"
        else replace(recipe, dtype="f32", inputs=tuple(map(in_f32, recipe.inputs)))
    )


def _convert(tensor: Array, recipe: Derivation) -> Array:
    dtype = NUMPY[recipe.dtype]
    if np.can_cast(tensor.dtype, dtype) and is_float(tensor.dtype) == is_float(dtype):
        return tensor.astype(dtype, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = tensor.astype(dtype)
    name = recipe.source_names()[0]
    if not is_float(dtype):
        if not np.array_equal(converted, tensor):
            raise WeightsError(f"{name} has values that {recipe.dtype} cannot hold. Give it as {recipe.dtype}.")
    elif (np.isinf(converted) & np.isfinite(tensor)).any():
        raise WeightsError(f"{name} has values too large for {recipe.dtype}. Compile with a wider dtype, such as f32.")
    return converted
