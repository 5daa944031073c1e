"""Arithmetic on sizes, and on a signature's dynamic ones."""

import ast
import functools
import math
import operator
from collections.abc import Mapping
from types import CodeType
from typing import Any, TypeVar, cast

from anychip.errors import ArtifactError, InputError

_Size = TypeVar("_Size")
_FUNCTIONS: dict[str, Any] = {"max": max, "min": min, "abs": abs, "round": round, "float": float, "int": int}
_FUNCTIONS |= {name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")}
_FUNCTIONS |= {"exact": operator.eq}  # of a formula in floats, and the one in integers that the code has in its place
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.IfExp, ast.Compare, ast.cmpop),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
    *(ast.UnaryOp, ast.unaryop, ast.BoolOp, ast.boolop),
)


def ceil_div(size: _Size, step: int) -> _Size:
    """Divide, rounding up. `size` may be a symbol, such as a kernel's value, that has + and //."""
    return cast(_Size, (cast(Any, size) + (step - 1)) // step)


def round_up(size: _Size, step: int) -> _Size:
    return cast(_Size, cast(Any, ceil_div(size, step)) * step)


def is_expression(text: str) -> bool:
    """Whether `text` is plain arithmetic, which is all that `evaluate` runs."""
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except (SyntaxError, ValueError):
        return False
    return all(
        isinstance(node, _SYNTAX)
        and (not isinstance(node, ast.Constant) or isinstance(node.value, int | float))
        and (not isinstance(node, ast.Call) or getattr(node.func, "id", None) in _FUNCTIONS)
        for node in nodes
    )


@functools.cache
def _code(text: str) -> CodeType:
    if not is_expression(text):
        raise ArtifactError(f"The file has a size that this release cannot evaluate: {text!r}. Upgrade anychip.")
    return compile(text, "<size>", "eval")


def symbols_in(text: str) -> list[str]:
    return [name for name in _code(text).co_names if name not in _FUNCTIONS]


def evaluate(size: int | str, symbols: Mapping[str, int]) -> Any:
    if isinstance(size, int):
        return size
    try:
        return symbols[size] if size in symbols else eval(_code(size), {"__builtins__": _FUNCTIONS}, symbols)
    except (ArithmeticError, ValueError) as error:
        raise InputError(f"The model's size {size} has no value for {dict(symbols)}. Use other shapes.") from error


def holds(condition: str, symbols: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(condition, symbols))
    except InputError:
        return False


def inexact(condition: str, symbols: Mapping[str, int]) -> str | None:
    """The reason to give users if an `exact` condition does not hold. `None` for any other."""
    match ast.parse(condition, mode="eval").body:
        case ast.Call(ast.Name("exact"), [in_floats, in_integers]) if not holds(condition, symbols):
            theirs, ours = (evaluate(ast.unparse(each), symbols) for each in (in_floats, in_integers))
            formula = ast.unparse(ast.parse(ast.unparse(in_floats).replace("float(", "(")))
            return (
                f"The model computes a size with floats, as {formula}, and their rounding errors decide"
                f" whether that is {theirs} or {ours}. Compute it with integers, as in `n * 7 // 10`"
            )
    return None


def solve(shapes: list[tuple[tuple[int | str, ...], tuple[int, ...]]]) -> dict[str, int]:
    """The symbols' values from pairs of a declared and an actual shape. The first occurrence decides."""
    pairs = [pair for declared, actual in shapes for pair in zip(declared, actual, strict=True)]
    dynamic = [(size, actual) for size, actual in pairs if isinstance(size, str)]
    values: dict[str, int] = {}
    for size, actual in sorted(dynamic, key=lambda pair: not pair[0].isidentifier()):
        unknown = [name for name in symbols_in(size) if name not in values]
        if len(unknown) == 1:  # torch.export allows only `a * symbol + b` where a symbol appears first
            at_zero, at_one = (evaluate(size, values | {unknown[0]: trial}) for trial in (0, 1))
            values[unknown[0]] = (actual - at_zero) // max(at_one - at_zero, 1)
    return values


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (count - 1).bit_length()
