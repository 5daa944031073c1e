"""Sort out the passes and the operators that a compile was given."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anychip.errors import CompileError
from anychip.kernels.triton.custom import Operator, triton_kernel
from anychip.lowering.ir.rewriter import Pass
from anychip.lowering.user_kernels import UserKernels
from anychip.support.scripts import running


@dataclass(frozen=True)
class Extensions:
    passes: list[Pass] = field(default_factory=list)
    operators: UserKernels = field(default_factory=UserKernels)
    definitions: dict[str, Operator] = field(default_factory=dict)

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
                found.definitions[name := _overload(each).name()] = each
                found.operators.given[name] = (triton_kernel(each.kernel, each.configure),) if each.configure else ()
            else:
                raise CompileError(f"An extension is a Pass, an Operator or a .py file, not a {type(each).__name__}.")
        return found

    def decompositions(self) -> dict[str, Callable[..., Any]]:
        from anychip.frontend.custom_ops import expansion, named

        operators = self.definitions.items()
        return {name: expansion(named(name), each.fallback, each.kernel is not None) for name, each in operators}


def _overload(operator: Operator) -> Any:
    """From what `torch.library.custom_op` returns, or from `torch.ops`."""
    op = getattr(operator.op, "_opoverload", None) or getattr(operator.op, "default", operator.op)
    if not hasattr(op, "_schema"):
        raise CompileError(f"{op!r} is not a torch.library op. Name it as torch.ops.namespace.name.")
    if (operator.kernel is None) != (operator.configure is None):
        raise CompileError(f"The Operator for {op} needs both a kernel and a configure function, or neither.")
    one_result = [str(result.type) for result in op._schema.returns] == ["Tensor"]
    if op._schema.is_mutable or (operator.kernel and not one_result):
        raise CompileError(f"{op} must change no argument and, to have a kernel, return one tensor.")
    return op
