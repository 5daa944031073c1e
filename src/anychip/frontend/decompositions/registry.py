"""The registry of decomposition rules. A rule takes its op's arguments, and returns the result or `NotImplemented`.

A rule may use any op, its own included: it is not applied again inside itself. It must not mutate a tensor, make one
from Python data, or branch on a dynamic size.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

aten: Any = torch.ops.aten
Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

AT_EXPORT: dict[Any, Rule] = {}
RULES: dict[Any, list[Rule]] = {}
# These change the types that an op works on, take the op as their first argument, and come before its own rules.
RETYPING: list[Rule] = []
RETYPED: set[Any] = set()  # the ops that they may change


class Unsupported(Exception):
    """A rule cannot make its op right. The message completes "aten.x ..." and ends with a way out."""


def overloads(*ops: Any) -> list[Any]:
    """The overloads that `ops` stand for.

    `aten.x` stands for each of its functional overloads that takes or gives tensors.
    """
    found = []
    for op in ops:
        if isinstance(op, torch._ops.OpOverload):
            found.append(op)
            continue
        every = (getattr(op, name) for name in op.overloads())
        found += [one for one in every if not one._schema.is_mutable and torch._C._dispatch_has_kernel(one.name())]
    return found


def rule(*ops: Any) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        for op in overloads(*ops):
            RULES.setdefault(op, []).append(function)
        return function

    return register


def family(*ops: Any) -> Callable[[_R], _R]:
    """One rule for several ops, which takes the op as its first argument."""

    def register(function: _R) -> _R:
        for op in overloads(*ops):
            rule(op)(functools.partial(function, op))
        return function

    return register


def at_export(*ops: Any) -> Callable[[_R], _R]:
    """Register a rule that export applies.

    Use it if our passes should match the result, or if the indices come from the user and must be guarded.
    """

    def register(function: _R) -> _R:
        AT_EXPORT.update(dict.fromkeys(overloads(*ops), function))
        return function

    return register


def from_pytorch(*ops: Any, register: Callable[..., Any] = rule) -> None:
    """Use the decompositions that PyTorch has, but does not apply by default."""
    for op in overloads(*ops):
        if op in torch._decomp.decomposition_table:
            register(op)(torch._decomp.decomposition_table[op])


@functools.cache
def core_decompositions() -> dict[Any, Rule]:
    table: dict[Any, Rule] = torch.export.default_decompositions().materialize()
    return table
