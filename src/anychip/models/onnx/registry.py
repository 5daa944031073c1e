"""How an ONNX op is written: a function of its inputs and then its attributes, which go by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from anychip.core.dtypes import Array, short_name, torch_dtype
from anychip.models.onnx.reading import check_type

# An array is known while tracing. Its elements are numbers, or expressions in the inputs' sizes.
Value = Tensor | Array
_LIMIT = 3e38  # beyond it, a number stands for the end of f32's range
_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Context:
    """The opset and the declared outputs of the node that is being translated."""

    opset: int
    outputs: Sequence[str]
    types: Mapping[str, torch.dtype]  # what each float type has become
    run_body: Any = None  # runs a graph that has no weights, such as the body of a function

    def dtype(self, name: str) -> Any:
        return self.types.get(name) or torch_dtype(name)

    def dtype_for(self, code: int) -> Any:
        return self.dtype(check_type(code, "a cast"))

    def tensor(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if value.dtype != object:
            dtype = self.dtype(str(short_name(value.dtype)))
            if value.size == 1:
                return torch.full(value.shape, number(value, dtype), dtype=dtype)
            return torch.tensor(value.tolist(), dtype=dtype).reshape(value.shape)
        real = any(isinstance(item, float | torch.SymFloat) for item in value.flat)
        items = [torch.scalar_tensor(item, dtype=self.dtype("f32" if real else "i64")) for item in value.flat]
        return (torch.stack(items) if value.size > 1 else items[0]).reshape(value.shape)


def number(value: Array, dtype: torch.dtype) -> Any:
    """The one element of `value`. A mask's "lowest float" becomes the lowest of a narrower type."""
    item = value.item()
    if isinstance(item, float) and dtype.is_floating_point and _LIMIT < abs(item) < np.inf:
        return min(max(item, torch.finfo(dtype).min), torch.finfo(dtype).max)
    return item


OPS: dict[str, Callable[[Sequence[Value | None], Mapping[str, Any], Context], Any]] = {}


def op(*names: str, known: Sequence[str] = (), sizes: Sequence[str] = (), raw: bool = False) -> Callable[[_F], _F]:
    """Register an op's translation.

    The inputs in `known` come as lists or numbers, and the others as tensors, unless the op takes them `raw`. Those
    in `sizes` come as the first do, but may also be read from a tensor as the model runs.

    An attribute that the function lacks is an error. A parameter named `context` gets the `Context`.
    """

    def register(function: _F) -> _F:
        parameters = list(inspect.signature(function).parameters)

        def convert(name: str, value: Any, context: Context) -> Any:
            if name not in (*known, *sizes):
                return value if raw or value is None else context.tensor(value)
            if isinstance(value, Tensor):
                if name not in sizes or not isinstance(value.numel(), int):
                    raise NotImplementedError(f"its {name} depends on a tensor's values")
                return [each.item() for each in value.unbind()] if value.ndim else value.item()
            return None if value is None else value.tolist()

        def call(given: Sequence[Value | None], attributes: Mapping[str, Any], context: Context) -> Any:
            args = [convert(parameters[min(n, len(parameters) - 1)], x, context) for n, x in enumerate(given)]
            return function(*args, **attributes, **{"context": context} if "context" in parameters else {})

        OPS.update(dict.fromkeys(names, call))
        return function

    return register


def as_size(number: Any) -> Any:
    """A number that must not be negative, perhaps from a tensor."""
    size = number.item() if isinstance(number, Tensor) else number
    if isinstance(size, torch.SymInt) and free_unbacked_symbols(size):
        torch._check(size >= 0)
    return size


def single(value: Any) -> Any:
    """A number that a model may give as a list of one."""
    return single(value[0]) if isinstance(value, list) else value


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise NotImplementedError(f"{otherwise} is not supported")
