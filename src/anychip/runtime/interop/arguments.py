"""Check a call against the signature. The compiled code checks nothing: a wrong size would crash it or be wrong."""

import functools
from collections import namedtuple
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anychip.core import sizes
from anychip.core.dtypes import FLOATS, NUMPY, Array, is_float, is_torch, short_name, to_numpy
from anychip.core.program import Signature, TensorSpec, Tree
from anychip.errors import InputError
from anychip.runtime.interop.conversion import UnrepresentableError, convert

_Shapes = tuple[tuple[int, ...] | None, ...]


class Arguments:
    """The checker of calls against one signature."""

    def __init__(self, signature: Signature):
        self._signature = signature
        self._parameters = {parameter.name: parameter for parameter in signature.parameters}
        self._positional = [parameter.name for parameter in signature.parameters if parameter.positional]
        self.fills = {p.tree.value: p.fill for p in signature.parameters if p.fill is not None}
        self.sizes = functools.lru_cache(256)(self._check_sizes)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors in the signature's order, with `None` for an optional one that was left out."""
        if len(args) > len(self._positional):
            raise InputError(f"Compiled for {self}, called with {len(args)} positional arguments.")
        given = dict(zip(self._positional, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise InputError(f"{name} was given twice, by position and by name.")
            if name not in self._parameters and value is not None:
                raise InputError(f"Compiled for {self}, called with {name}. Compile with it among the example inputs.")
            given[name] = value
        tensors: list[Any] = [None] * len(self._signature.inputs)
        for name, parameter in self._parameters.items():
            if name in given and not (given[name] is None and parameter.fill is not None):
                _gather(parameter.tree, given[name], name, tensors)
            elif parameter.required:
                raise InputError(f"Compiled for {self}, called without {name}.")
        return tensors

    def by_name(self, named: Mapping[str, Any]) -> list[Any]:
        """As `flatten`, from the flat names that .npz files use."""
        if not isinstance(named, Mapping):
            raise InputError(f"Expected the inputs {self} in a dict, not a {type(named).__name__}.")
        specs = self._signature.inputs
        missing = [spec.name for n, spec in enumerate(specs) if spec.name not in named and n not in self.fills]
        if missing or named.keys() - {spec.name for spec in specs}:
            raise InputError(f"Compiled for {self}, called with ({', '.join(named)}).")
        return [named.get(spec.name) for spec in specs]

    def complete(self, given: Sequence[Any]) -> list[Array]:
        """The tensors from `flatten` or `by_name`, checked and converted on the host, with optional ones filled."""
        specs = self._signature.inputs
        arrays = [None if x is None and n in self.fills else on_host(x, specs[n]) for n, x in enumerate(given)]
        values = self.sizes(tuple(None if array is None else array.shape for array in arrays))

        def filled(n: int) -> Array:
            return np.full(
                [sizes.evaluate(size, values) for size in specs[n].shape], self.fills[n], NUMPY[specs[n].dtype]
            )

        return [filled(n) if array is None else array for n, array in enumerate(arrays)]

    def check_apart(self, given: Sequence[Any]) -> None:
        """The trace took its inputs for separate tensors, so a change to one would not show in another."""
        spans, specs = [_span(value) for value in given], self._signature.inputs
        for position in self._signature.mutated_inputs:
            start, end = spans[position]
            for other, (first, last) in enumerate(spans):
                if other != position and start < last and first < end:
                    changed, name = specs[position].name, specs[other].name
                    raise InputError(f"The model changes {changed}, which shares memory with {name}. Pass a copy.")

    def _check_sizes(self, shapes: _Shapes) -> dict[str, int]:
        given = [(spec, shape) for spec, shape in zip(self._signature.inputs, shapes, strict=True) if shape is not None]
        for spec, shape in given:
            if len(shape) != len(spec.shape):
                raise InputError(f"{spec.name}: compiled for {spec}, called with shape {list(shape)}.")
        values = sizes.solve([(spec.shape, shape) for spec, shape in given])
        for spec, shape in given:
            if tuple(sizes.evaluate(size, values) for size in spec.shape) != shape:
                used = [name for size in spec.shape if isinstance(size, str) for name in sizes.symbols_in(size)]
                where = f" with {_assignments({name: values[name] for name in used})}" if used else ""
                raise InputError(f"{spec.name}: compiled for {spec}{where}, called with shape {list(shape)}.")
        for symbol in self._signature.symbols:
            value = values[symbol.name]
            if value < symbol.min_size or (symbol.max_size is not None and value > symbol.max_size):
                spec = next(
                    spec for spec, _ in given if any(symbol.name in sizes.symbols_in(str(s)) for s in spec.shape)
                )
                limits = f"{symbol.min_size}..{symbol.max_size or ''}"
                raise InputError(
                    f"{spec.name}: compiled for {spec} with {symbol.name} in {limits}, called with {value}."
                )
        for condition in self._signature.conditions:
            if not sizes.holds(condition, values):
                if reason := sizes.inexact(condition, values):
                    raise InputError(f"Called {self} with {_assignments(values)}. {reason}, or use other sizes.")
                raise InputError(
                    f"Compiled for {self} where {condition}, called with {_assignments(values)}."
                    " Use other sizes, or compile for these."
                )
        return values

    def __str__(self) -> str:
        return f"({', '.join(f'{spec.name}: {spec}' for spec in self._signature.inputs)})"


def _span(value: Any) -> tuple[int, int]:
    """The addresses from a tensor's first element to past its last."""
    if isinstance(value, np.ndarray) and value.size:
        return np.lib.array_utils.byte_bounds(value)
    if is_torch(value) and value.numel():
        extent = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        return value.data_ptr(), value.data_ptr() + extent * value.element_size()
    return 0, 0


def _assignments(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())


def _is_same(given: object, constant: object) -> bool:
    """A NaN is the same as another."""
    return given == constant or (given != given and constant != constant)


def _gather(tree: Tree, value: Any, path: str, tensors: list[Any]) -> None:
    if tree.kind == "tensor":
        if value is None:
            raise InputError(f"{path}: compiled for a tensor, called with None.")
        tensors[tree.value] = value
    elif tree.kind == "constant":
        scalar = value.item() if isinstance(value, np.generic) else value
        if not isinstance(scalar, int | float | str | None) or not _is_same(scalar, tree.value):
            called = repr(value) if isinstance(scalar, int | float | str | None) else f"a {type(value).__name__}"
            raise InputError(
                f"{path}: compiled for the constant {tree.value!r}, called with {called}. Compile with that."
            )
    elif tree.kind == "dict":
        mapping = (
            value
            if isinstance(value, Mapping)
            else {k: v for k, v in getattr(value, "__dict__", {}).items() if v is not None}
        )
        if mapping.keys() != set(tree.keys):
            called = str(list(mapping) or type(value).__name__)
            raise InputError(f"{path}: compiled for a dict of {list(tree.keys)}, called with {called}.")
        for key, child in zip(tree.keys, tree.children, strict=True):
            _gather(child, mapping[key], f"{path}.{key}", tensors)
    elif isinstance(value, tuple | list) and len(value) == len(tree.children):
        for position, (child, item) in enumerate(zip(tree.children, value, strict=True)):
            _gather(child, item, f"{path}.{position}", tensors)
    else:
        called = f"{len(value)} items" if isinstance(value, tuple | list) else f"a {type(value).__name__}"
        raise InputError(f"{path}: compiled for a {tree.kind} of {len(tree.children)} items, called with {called}.")


def on_host(value: Any, spec: TensorSpec) -> Array:
    """`value` as a dense array of the compiled dtype. Floats are rounded; no value may overflow."""
    try:
        array = to_numpy(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(f"{spec.name}: compiled for {spec}, called with a {type(value).__name__}: {error}") from error
    wanted = NUMPY[spec.dtype]
    if array.dtype != wanted:
        real = is_float(array.dtype)
        listed = not isinstance(value, np.ndarray) and not is_torch(value)
        if spec.dtype in FLOATS:
            allowed = real or (listed and array.dtype.kind in "iu")
        else:
            allowed = array.dtype.kind in ("c" if wanted.kind == "c" else "biu") or (listed and not array.size)
        if not allowed:
            raise InputError(f"{spec.name}: compiled for {spec}, called with {short_name(array.dtype) or array.dtype}.")
        try:
            array = convert(array, wanted, is_mask(spec))
        except UnrepresentableError as error:
            raise overflow(spec, error) from None
    return array if array.flags.c_contiguous else array.copy()


def is_mask(spec: TensorSpec) -> bool:
    """Whether an input is named as a mask, in which any very negative number stands for "never"."""
    return spec.dtype in FLOATS and spec.name.lower().rstrip("._0123456789").endswith(("mask", "masks"))


def overflow(spec: TensorSpec, error: UnrepresentableError) -> InputError:
    way_out = " Compile with a wider dtype, or give a mask's hidden places as -inf." * (spec.dtype in FLOATS)
    return InputError(
        f"{spec.name}: compiled for {spec}, called with values that {spec.dtype} cannot hold, such as {error}.{way_out}"
    )


def rebuild(tree: Tree, tensors: Sequence[Any], values: Mapping[str, int]) -> Any:
    """The result in PyTorch's structure."""
    if tree.kind == "tensor":
        return tensors[tree.value]
    if tree.kind in ("constant", "size"):
        return tree.value if tree.kind == "constant" else sizes.evaluate(tree.value, values)
    items = [rebuild(child, tensors, values) for child in tree.children]
    if tree.kind == "dict":
        return dict(zip(tree.keys, items, strict=True))
    if tree.kind == "namedtuple":
        return _named_tuple(tree.value, tree.keys)(*items)
    return tuple(items) if tree.kind == "tuple" else items


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)
