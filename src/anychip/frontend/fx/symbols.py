"""Name the dynamic sizes of an exported program, and write down what it assumes about them."""

import keyword
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import Max, Min, Mod
from torch.utils._sympy.printers import PythonPrinter

from anychip.core import sizes
from anychip.core.program import Dim, Symbol
from anychip.errors import CompileError, InputError
from anychip.frontend.fx import questions

UNKNOWN = "_unknown"
_TRIALS = 8000


class _Name(sympy.Symbol):  # type: ignore[misc]
    """One of our names for a size. It never equals a symbol of export's, which may be called s0 too."""


class _Exact(sympy.Function):  # type: ignore[misc]
    """The condition that a formula in floats equals one in integers."""


class _Printer(PythonPrinter):
    def _print__Exact(self, expression: Any) -> str:
        return f"exact({self.stringify(expression.args, ', ')})"

    def _print_Float(self, expression: Any) -> str:
        return repr(float(expression))

    def _print_Pow(self, expression: Any) -> str:
        base, exponent = expression.args
        if exponent.is_Integer and exponent > 0:
            return "(" + "*".join([f"({self._print(base)})"] * int(exponent)) + ")"
        return f"{base}**{exponent}"

    def _print_FloatPow(self, expression: Any) -> str:
        base, exponent = expression.args
        return f"sqrt({self._print(base)})" if exponent == 0.5 else str(super()._print_FloatPow(expression))


def expression_of(size: int | torch.SymInt | torch.SymBool) -> Any:
    return sympy.sympify(size) if isinstance(size, int) else size.node.expr


def assume_typical(values: Any) -> None:
    """Let tracing decide on the sizes of these tensors that depend on values, as if each were a few hundred.

    Each such decision becomes an assertion, which the compiled code checks.
    """
    tensors = (x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor))
    size: Any
    for size in (size for x in tensors for size in x.shape if isinstance(size, torch.SymInt)):
        environment = size.node.shape_env
        for symbol in free_unbacked_symbols(size):
            environment.real_tensor_prop_unbacked_vals.setdefault(symbol, questions.typical(environment, symbol))


class Symbols:
    """The dynamic sizes of one exported program, with their names and their guards."""

    def __init__(self, exported: ExportedProgram, inputs: Sequence[torch.Tensor], names: Sequence[Mapping[int, str]]):
        self._renamed: dict[Any, Any] = {}
        self._atoms: dict[Any, str] = {}
        self._conditions: list[Any] = []
        self._ranges: dict[str, Symbol] = {}
        self._clippings: set[str] = set()
        axes = [
            (expression_of(size), names[position].get(axis) if names else None)
            for position, tensor in enumerate(inputs)
            for axis, size in enumerate(tensor.shape)
        ]
        for expression, name in axes:
            if expression.is_Symbol and name and not keyword.iskeyword(name) and sizes.symbols_in(name):
                self._name(expression, name, exported)
        for expression, _ in axes:
            for symbol in sorted(expression.free_symbols - self._renamed.keys(), key=str):
                self._name(symbol, next(f"s{n}" for n in range(1 << 20) if f"s{n}" not in self._ranges), exported)
        every: list[Any] = [size for tensor in inputs for size in tensor.shape]
        environment = next((size.node.shape_env for size in every if isinstance(size, torch.SymInt)), None)
        self._asked = questions.asked_by_model(environment) if environment else None
        self._replacements = environment.replacements if environment else {}
        self._replace = environment.replace if environment else sympy.sympify
        if environment is not None:
            deferred = [check for checks in environment.deferred_runtime_asserts.values() for check in checks]
            self._conditions += [environment.replace(guard.expr) for guard in [*environment.guards, *deferred]]
        # Loading a saved program adds these, for its strides. The oracle finds out whether a size may be 1.
        self._conditions = [each for each in self._conditions if not _not_one(each) <= self._renamed.keys()]

    def _name(self, symbol: Any, name: str, exported: ExportedProgram) -> None:
        new = _Name(name, integer=True, positive=True)
        if self._renamed.setdefault(symbol, new) != new:  # the model ties two axes that were named apart
            return
        bounds = exported.range_constraints.get(symbol)
        minimum = int(bounds.lower) if bounds and bounds.lower > 2 else 1  # export reports 2 for "any size"
        limits = [int(bounds.upper)] if bounds and bounds.upper < 2**62 else []
        if earlier := self._ranges.get(name):
            minimum, limits = max(minimum, earlier.min_size), limits + ([earlier.max_size] if earlier.max_size else [])
        self._ranges[name] = Symbol(name, minimum, min(limits, default=None))

    def knows(self, expression: Any) -> bool:
        """Whether the inputs' shapes decide `expression`."""
        return bool(expression.free_symbols <= self._renamed.keys())

    def lost(self) -> str | None:
        """The name of a size that tracing has since fixed at the example's."""
        fixed = (name for symbol, name in self._renamed.items() if self._replacements.get(symbol, symbol).is_Integer)
        return next(map(str, fixed), None)

    def is_doubtful(self, condition: str) -> bool:
        """Whether a condition may be there only for strides: that a size is not 1, or one about a clipped slice.

        One that has a symbol that the model's own Python asked about never is.
        """
        if self._asked is None:
            return False
        asked = {str(self._renamed[symbol]) for symbol in self._asked if symbol in self._renamed}
        is_clipping = condition in self._clippings
        return (is_clipping or condition.endswith(" != 1")) and asked.isdisjoint(sizes.symbols_in(condition))

    def require(self, condition: Any) -> None:
        self._conditions.append(condition)

    def require_exact(self, in_floats: Any, in_integers: Any) -> None:
        """Refuse the calls for which the two differ. If values decide that, and they can differ, refuse the model."""
        if self.knows(condition := _Exact(in_floats, in_integers)):
            self.require(condition)
            return
        unknown = sorted(condition.free_symbols - self._renamed.keys(), key=str)
        text = self.text(condition.xreplace({each: sympy.Symbol(f"count{n}") for n, each in enumerate(unknown)}))
        draws = random.Random(0)
        for _ in range(_TRIALS if sizes.is_expression(text) and all(each.is_integer for each in unknown) else 0):
            values = {name: draws.randint(2, _TRIALS // 4) for name in sizes.symbols_in(text)}
            with suppress(InputError):  # such as a division by zero
                if not sizes.evaluate(text, values):
                    raise CompileError(f"For some counts that depend on values: {sizes.inexact(text, values)}.")

    def text(self, expression: Any) -> str:
        return re.sub(r"math\.|torch\._?sym_", "", _Printer().doprint(expression.xreplace(self._renamed)))

    def dim(self, size: int | torch.SymInt) -> Dim:
        """A size as the signature has it."""
        expression = expression_of(size)
        if expression.is_Integer:
            return int(expression)
        return text if self.knows(expression) and sizes.is_expression(text := self.text(expression)) else "?"

    def estimate(self, size: torch.SymInt) -> Dim:
        """As `dim`, with `UNKNOWN` for each number that depends on values, up to its own limit."""
        bounds, unknown = size.node.shape_env.var_to_range, sympy.Symbol(UNKNOWN, integer=True, positive=True)
        limits = {symbol: bounds[symbol].upper for symbol in free_unbacked_symbols(size)}
        guesses = {symbol: sympy.Min(unknown, most) if most < 2**31 else unknown for symbol, most in limits.items()}
        text = self.text(expression_of(size).xreplace(guesses))
        return text if sizes.is_expression(text) and {*sizes.symbols_in(text)} <= {UNKNOWN, *self._ranges} else "?"

    def product(self, size: int | torch.SymInt) -> str:
        """A size as the IR has it: a product of names and a number, in which equal sizes read the same."""
        expression = sympy.factor(expression_of(size).xreplace(self._renamed))
        factors = []
        for factor in sympy.Mul.make_args(expression):
            base, count = factor.as_base_exp()
            if (factor.is_Rational and not (factor.is_Integer and factor >= 0)) or not (count.is_Integer and count > 0):
                return self._atom(expression)
            factors += [str(factor)] if factor.is_Integer else [self._atom(base)] * int(count)
        return "*".join(factors)

    def _atom(self, expression: Any) -> str:
        if expression in self._renamed.values():
            return str(expression)
        return self._atoms.setdefault(expression, f"_{len(self._atoms)}")

    def atoms(self) -> dict[str, str]:
        """The names that `product` gave to sizes that are no products, with their formulas, where those are known."""
        known = (pair for pair in self._atoms.items() if pair[0].free_symbols <= {*self._renamed.values()})
        return {name: text for expression, name in known if sizes.is_expression(text := self.text(expression))}

    def finish(self) -> tuple[tuple[Symbol, ...], tuple[str, ...]]:
        """The symbols, and the conditions that their ranges do not already state."""
        ranges, conditions = dict(self._ranges), list[str]()
        tied = [symbol for symbol in self._replacements if symbol in self._renamed]
        wanted = list(self._conditions)
        for symbol in tied:  # to another size, by one of our rules
            old = self._ranges[(name := self._renamed[symbol]).name]
            wanted += [symbol >= old.min_size, symbol <= (old.max_size or 2**62)]
            if all(other in tied or its != name for other, its in self._renamed.items()):
                ranges.pop(name.name, None)
        wanted = [self._replace(condition) for condition in wanted] if tied else wanted
        for condition in _unique(c.xreplace(self._renamed) for c in wanted if self.knows(c)):
            if condition is sympy.true or _narrow(ranges, condition):
                continue
            if not sizes.is_expression(self.text(condition)):
                raise CompileError(
                    f"The model makes an assumption about {', '.join(sorted(map(str, condition.free_symbols)))} that"
                    " cannot be checked when it is called. Make those sizes static."
                )
            conditions += map(self.text, _apart(condition))
            self._clippings.update(self.text(part) for part in _apart(condition) if _is_about_slice(part))
        return tuple(ranges.values()), tuple(_unique(conditions))


def _is_about_slice(condition: Any) -> bool:
    """Whether it says that a clipped slice is whole, is not whole, or is not empty."""
    if not isinstance(condition, sympy.Eq | sympy.Ne) or not condition.has(Min, Max) or len(condition.free_symbols) > 1:
        return False
    return all(side.free_symbols for side in condition.args) or condition == sympy.Ne(condition.lhs, 0)


def _apart(condition: Any) -> list[Any]:
    """Export's "two or more" as three conditions, since the oracle may find that 1 or 0 will do."""
    is_order = isinstance(condition, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt)
    if not is_order or condition.lts != (1 if isinstance(condition, sympy.Lt | sympy.Gt) else 2):
        return [condition]
    factor, size = condition.gts.as_content_primitive()
    parts = [sympy.Ge(size, 0), sympy.Ne(size, 0), *[sympy.Ne(size, 1)] * (factor == 1)]
    return [part for part in parts if part is not sympy.true] if factor.is_Integer and size.is_integer else [condition]


def _not_one(condition: Any) -> set[Any]:
    """The sizes, if all that `condition` says is that their product is not 1, as `n % (size * n) != 0` does."""
    if not isinstance(condition, sympy.Ne):
        return {None}
    if condition.rhs == 0 and isinstance(condition.lhs, Mod):
        return {sympy.cancel(condition.lhs.args[1] / condition.lhs.args[0])}
    return {*sympy.Mul.make_args(sympy.cancel(condition.lhs / condition.rhs))} if condition.rhs != 0 else {None}


def _unique(items: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(items))


def _narrow(ranges: dict[str, Symbol], condition: Any) -> bool:
    """Fold a linear bound on one symbol into its range, which makes for a clearer error."""
    if not isinstance(condition, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt) or len(condition.free_symbols) != 1:
        return False
    (symbol,) = condition.free_symbols
    slack = condition.gts - condition.lts - int(isinstance(condition, sympy.Lt | sympy.Gt))  # must not be negative
    offset, term = slack.as_coeff_Add()
    slope, rest = term.as_coeff_Mul()
    if rest != symbol:
        return False
    old = ranges[symbol.name]
    if slope > 0:
        minimum = int(sympy.ceiling(-offset / slope))
        ranges[old.name] = Symbol(old.name, max(old.min_size, minimum if minimum > 2 else 1), old.max_size)
    elif (maximum := int(sympy.floor(-offset / slope))) < 2**62:
        ranges[old.name] = Symbol(old.name, old.min_size, min(old.max_size or maximum, maximum))
    return True
