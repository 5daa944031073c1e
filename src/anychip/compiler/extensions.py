"""Sort out the passes and the operators that a compile was given."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anychip.errors import CompileError
from anychip.kernels.registry import Kernel
from anychip.kernels.triton.custom import triton_kernel
from anychip.lowering.custom.user_kernels import UserKernels
from anychip.lowering.ir.rewriter import Pass
from anychip.ops.base.operator import Operator
from anychip.support.scripts import running


@dataclass(frozen=True)
class Extensions:
    """The user's passes, kernels and op definitions."""

    passes: list[Pass] = field(default_factory=list)
    operators: UserKernels = field(default_factory=UserKernels)
    definitions: dict[str, Callable[..., Any]] = field(default_factory=dict)

    @staticmethod
    def of(given: Any) -> "Extensions":
        found, pending = Extensions(), [given]
        while pending:
            each = pending.pop(0)
            if isinstance(each, list | tuple):
                pending[:0] = each
            elif isinstance(each, str | os.PathLike):
                with running(Path(each), str(each)) as script:
                    pending.insert(0, script.EXTENSIONS)
            elif isinstance(each, Pass):
                found.passes.append(each)
            elif isinstance(each, Operator):
                found.operators.given[each.name] = _kernels(each)
                if _code(found.definitions.get(each.name, each.fallback)) != _code(each.fallback):
                    raise CompileError(f"Two Operators with different definitions are called {each.name}. Rename one.")
                found.definitions[each.name] = each.fallback
            else:
                raise CompileError(f"An extension is a Pass, an Operator or a .py file, not a {type(each).__name__}.")
        return found

    def decompositions(self) -> dict[str, Callable[..., Any]]:
        from anychip.frontend.exporting.custom_ops import expansion, named

        definitions, kernels = self.definitions.items(), self.operators.given
        return {name: expansion(named(name), definition, bool(kernels[name])) for name, definition in definitions}


def _code(definition: Callable[..., Any]) -> object:
    """What is equal for the functions that two runs of one file make."""
    return getattr(definition, "__code__", type(definition).__qualname__)


def _kernels(operator: Operator) -> tuple[Kernel, ...]:
    """The kernels of a user's operator, which is checked first."""
    name = operator.name
    if "::" not in name:
        raise CompileError(f'The name of an Operator has a namespace, as in "mine::swish", and {name!r} has none.')
    if (operator.kernel is None) != (operator.configure is None):
        raise CompileError(f"The Operator for {name} needs both a kernel and a configure function, or neither.")
    if not isinstance(operator.kernels, list | tuple) or not all(isinstance(x, Kernel) for x in operator.kernels):
        raise CompileError(f"The kernels of {name} are a list of what `kernel` and `triton_kernel` give.")
    kernels = (*operator.kernels, *([triton_kernel(operator.kernel, operator.configure)] if operator.configure else []))
    schema = operator.torch_op._schema
    if schema.is_mutable or (kernels and {str(result.type) for result in schema.returns} != {"Tensor"}):
        raise CompileError(f"{name} must change no argument and, to have a kernel, return a tensor or a tuple of them.")
    return kernels
