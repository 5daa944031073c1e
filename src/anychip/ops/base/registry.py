"""The operators that the files of `anychip.ops` define."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anychip.errors import CompileError
from anychip.ops.base.operator import Operator
from anychip.ops.base.schema import SchemaError

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


@functools.cache
def operators() -> Mapping[str, Operator]:
    """The operators, by their ops' names in a program: "anychip.linear", "aten.bmm"."""
    files = pkgutil.iter_modules([str(Path(__file__).parents[1])], "anychip.ops.")
    values = (value for file in files for value in vars(importlib.import_module(file.name)).values())
    return {value.name: value for value in values if isinstance(value, Operator)}


@functools.cache
def heavy_ops() -> frozenset[str]:
    """The names of those that are offered to kernels."""
    return frozenset(name for name, operator in operators().items() if operator.label)


def attributes_of(op: "Op") -> dict[str, Any]:
    """The keyword arguments that a fused op's definition gets, defaults included. PyTorch's ops have none."""
    return operators()[op.name].attributes(op) if op.name in operators() else {}


def verify(op: "Op") -> None:
    """Check an op. Raises `CompileError` unless `op`, if it is one of ours, fits the schema of its `Operator`."""
    if not op.name.startswith("anychip.") or op.name == "anychip.weight":
        return
    operator = operators().get(op.name)
    if operator is None or (op.attribute("version") or 1) > operator.version:
        raise CompileError(f"The program has an op of a newer release, {op.name}. Upgrade anychip.")
    try:
        operator.verify(op)
    except SchemaError as error:
        raise CompileError(f"{op.name} {op.origin} is not valid: {error}.") from None
