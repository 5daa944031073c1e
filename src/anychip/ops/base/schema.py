"""An op's schema: its operands and attributes, which are its definition's parameters, and the types of its tensors.

Positional parameters are operands, and keyword-only ones are attributes. The tensors' types are written in one line,
the operands and then the results, as in `T[*rows, k], T[n, k] -> float[*rows, n]`.

| Part | Means |
| `f32`, `float`, `any` | That element type, any float type, any type |
| `T` | A float type that is the same wherever it stands |
| `16`, `k`, `_` | That size, a size that is the same wherever it stands, any size |
| `*rows`, `*_` | Any number of such sizes |

Only sizes that are known at compile time are compared.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import msgspec

from anychip.core.dtypes import FLOATS
from anychip.core.shapes import TensorType
from anychip.ops.base.pytorch import Tensor


class SchemaError(ValueError):
    """An op does not fit its schema."""


@dataclass(frozen=True)
class Pattern:
    """The types that one tensor may have."""

    dtype: str
    sizes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(self.sizes)}]"

    def match(self, kind: TensorType, bound: dict[str, Any]) -> bool:
        """Whether `kind` fits. `bound` has the values of the names that earlier tensors used, and gets the new ones."""
        if self.dtype not in ("any", kind.dtype) and not (self.dtype in ("T", "float") and kind.dtype in FLOATS):
            return False
        if self.dtype == "T" and bound.setdefault("T", kind.dtype) != kind.dtype:
            return False
        names: list[str] = []
        for name in self.sizes:
            count = len(kind.shape) - len(self.sizes) + 1
            if name == "*_":
                names += ["_"] * count
            elif name.startswith("*"):
                names += [f"{name}{axis}" for axis in range(bound.setdefault(name, count))]
            else:
                names.append(name)
        if len(names) != len(kind.shape):
            return False
        known = [(name, size) for name, size in zip(names, kind.shape, strict=True) if isinstance(size, int)]
        return all(
            size == (int(name) if name.isdigit() else bound.setdefault(name, size))
            for name, size in known
            if name != "_"
        )


class Schema:
    """The operands, the attributes and the results of an op."""

    def __init__(self, definition: Callable[..., Any], types: str):
        parameters = inspect.signature(definition).parameters.values()
        self.operands = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.attributes = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
        given, self.results = (
            [Pattern(dtype, tuple(sizes.split(", "))) for dtype, sizes in re.findall(r"(\w+)\[(.*?)\]", side)]
            for side in types.split("->")
        )
        tensors = [each.name for each in self.operands if Tensor in (each.annotation, *get_args(each.annotation))]
        self.tensors = dict(zip(tensors, given, strict=True))

    def read(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute as the definition takes it, from those that an op has. A tuple is stored as "1,2"."""
        if unknown := stored.keys() - self.attributes.keys():
            raise SchemaError(f"it has no attribute {min(unknown)}")
        values = {}
        for name, parameter in self.attributes.items():
            if name not in stored and parameter.default is parameter.empty:
                raise SchemaError(f"it needs the attribute {name}")
            value = stored.get(name, parameter.default)
            is_text = get_origin(parameter.annotation) is tuple and isinstance(value, str)
            values[name] = _converted(value.split(",") if is_text else value, parameter, strict=not is_text)
        return values

    def check(self, operands: Sequence[Any], results: Sequence[TensorType]) -> None:
        """Check the types. `operands` has a `TensorType` for each tensor."""
        for what, found, declared in (("operands", operands, self.operands), ("results", results, self.results)):
            if len(found) != len(declared):
                raise SchemaError(f"it has {len(found)} {what}, not {len(declared)}")
        tensors = []
        for parameter, operand in zip(self.operands, operands, strict=True):
            if parameter.name not in self.tensors:
                _converted(operand, parameter)
            elif operand is not None or parameter.annotation is Tensor:
                tensors.append((parameter.name, operand, self.tensors[parameter.name]))
        tensors += [("a result", *pair) for pair in zip(results, self.results, strict=True)]
        bound: dict[str, Any] = {}
        for name, kind, pattern in tensors:
            if not isinstance(kind, TensorType):
                raise SchemaError(f"{name} is not a tensor")
            if not pattern.match(kind, bound):
                actual = Pattern(kind.dtype, tuple(map(str, kind.shape)))
                raise SchemaError(f"{name} is {actual}, which with the other tensors does not fit {pattern}")

    def torch_schema(self) -> str:
        """The schema as `torch.library` writes it. Only operands can pass through an export."""
        operands = ", ".join(
            f"{_torch_type(each.annotation)} {each.name}" + f"={each.default!r}" * (each.default is not each.empty)
            for each in self.operands
        )
        return f"({operands}) -> ({', '.join(['Tensor'] * len(self.results))})"

    def empty_results(self, *operands: Any) -> Any:
        """Uninitialised results for PyTorch's tensors. Their sizes must all be numbers or names of the operands'."""
        sizes, like = dict[str, Any](), dict[str, Any]()
        for parameter, operand in zip(self.operands, operands, strict=False):  # PyTorch leaves out defaults
            if operand is not None and (pattern := self.tensors.get(parameter.name)):
                sizes = dict(zip(pattern.sizes, operand.shape, strict=True)) | sizes
                like.setdefault(pattern.dtype, operand)
        results = [
            like[pattern.dtype].new_empty([int(name) if name.isdigit() else sizes[name] for name in pattern.sizes])
            for pattern in self.results
        ]
        return results[0] if len(results) == 1 else tuple(results)


def _torch_type(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "str"
    return "Tensor?" if Tensor in get_args(annotation) else annotation.__name__


def _converted(value: Any, parameter: inspect.Parameter, strict: bool = True) -> Any:
    try:
        return msgspec.convert(value, parameter.annotation, strict=strict)
    except msgspec.ValidationError as error:
        raise SchemaError(f"{parameter.name} is wrong: {error}") from None
