"""Scalars and vectors whose Python operators write MLIR."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from anychip.core.records import replace

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


@dataclass(frozen=True)
class Type:
    """The type of a scalar or a vector."""

    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"vector<{self.lanes}x{self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element.startswith("f")

    @property
    def scalar(self) -> "Type":
        return Type(self.element)

    def of(self, element: str) -> "Type":
        return replace(self, element=element)


INDEX = Type("index")


class Code:
    """The operations of one function, in order."""

    def __init__(self, rounds_to_bf16: bool = False) -> None:
        self.rounds_to_bf16 = rounds_to_bf16  # in one instruction
        self.prologue: list[str] = []  # constants and buffers, which every region can see
        self.lines: list[str] = []
        self._count = 0
        self._constants: dict[str, Value] = {}

    def fresh(self, type: Type) -> "Value":
        self._count += 1
        return Value(self, f"%{self._count}", type)

    def emit(self, operation: str, type: Type) -> "Value":
        result = self.fresh(type)
        self.lines.append(f"{result} = {operation}")
        return result

    def constant(self, number: float | Sequence[float], type: Type = INDEX) -> "Value":
        if isinstance(number, Sequence):
            literal = "[" + ", ".join(_literal(each, type) for each in number) + "]"
        else:
            literal = _literal(number, type)
        operation = f"arith.constant {f'dense<{literal}>' if type.lanes else literal} : {type}"
        operation = operation.removesuffix(" : i1")
        if operation not in self._constants:
            self._constants[operation] = self.fresh(type)
            self.prologue.append(f"{self._constants[operation]} = {operation}")
        return self._constants[operation]

    def value(self, operand: Operand, type: Type = INDEX) -> "Value":
        """`operand` as `type`: a number becomes a constant, and a scalar is repeated in every lane."""
        if not isinstance(operand, Value):
            return self.constant(operand, type)
        if operand.type == type:
            return operand
        if operand.type != type.scalar:
            raise TypeError(f"expected {type}, got {operand.type}")
        return self.emit(f"vector.broadcast {operand} : {operand.type} to {type}", type)


def _literal(number: float, type: Type) -> str:
    if type.element == "f32":
        return "0x" + struct.pack(">f", number).hex()  # exact, and the only spelling of infinity
    if type.element == "i1":
        return "true" if number else "false"
    return str(float(number) if type.is_float else int(number))


@dataclass(frozen=True, eq=False)
class Value:
    """An SSA value. Integers compare as signed; `//`, `%` and `>>` are for those that are not negative."""

    code: Code
    name: str
    type: Type

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the kernel runs: use `when` or `where`")

    def __add__(self, other: Operand) -> "Value":
        return _binary("addf", "addi", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return _binary("subf", "subi", self, other)

    def __rsub__(self, other: float) -> "Value":
        return _binary("subf", "subi", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return _binary("mulf", "muli", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> "Value":
        return apply("arith.divf", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return apply("arith.divf", other, self)

    def __floordiv__(self, other: Index) -> "Value":
        return apply("arith.divui", self, other)

    def __rfloordiv__(self, other: int) -> "Value":
        return apply("arith.divui", other, self)

    def __mod__(self, other: Index) -> "Value":
        return apply("arith.remui", self, other)

    def __and__(self, other: Index) -> "Value":
        return apply("arith.andi", self, other)

    def __or__(self, other: Index) -> "Value":
        return apply("arith.ori", self, other)

    def __xor__(self, other: Index) -> "Value":
        return apply("arith.xori", self, other)

    def __invert__(self) -> "Value":
        """The negation of a condition."""
        return apply("arith.xori", self, 1)

    def __lshift__(self, bits: int) -> "Value":
        return apply("arith.shli", self, bits)

    def __rshift__(self, bits: Index) -> "Value":
        return apply("arith.shrui", self, bits)

    def signed_shift(self, bits: int) -> "Value":
        """An arithmetic shift to the right."""
        return apply("arith.shrsi", self, bits)

    def __neg__(self) -> "Value":
        return apply("arith.negf", self)

    def __abs__(self) -> "Value":
        return apply("math.absf", self)

    def __lt__(self, other: Operand) -> "Value":
        return _compare("olt", "slt", self, other)

    def __gt__(self, other: Operand) -> "Value":
        return _compare("ogt", "sgt", self, other)

    def equals(self, other: Operand) -> "Value":
        return _compare("oeq", "eq", self, other)

    def cast(self, how: str, element: str) -> "Value":
        """Convert to another element type. `how` is an op of the arith dialect: "extf", "trunci", "bitcast"."""
        type = self.type.of(element)
        return self.code.emit(f"arith.{how} {self} : {self.type} to {type}", type)

    def as_vector_of(self, element: str) -> "Value":
        """The same bits, in lanes of another width."""
        type = Type(element, self.type.lanes * int(self.type.element[1:]) // int(element[1:]))
        return self.code.emit(f"vector.bitcast {self} : {self.type} to {type}", type)

    def lane(self, number: int) -> "Value":
        return self.code.emit(
            f"vector.extract {self}[{number}] : {self.type.scalar} from {self.type}", self.type.scalar
        )

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All the lanes into one scalar, as a tree: left to itself, LLVM may take them one after another."""
        lanes = self.type.lanes
        if lanes == 1:
            return self.lane(0)
        parts = max(2, lanes // (lanes & -lanes))  # any odd factor first, which keeps the pieces in whole registers
        width = lanes // parts
        pieces = (shuffle(self, self, range(start, start + width)) for start in range(0, lanes, width))
        return reduce(combine, pieces).fold(combine)

    def sum(self) -> "Value":
        return self.fold(Value.__add__)


def _unify(*operands: Operand, lanes: int = 0) -> list[Value]:
    widest = max((each for each in operands if isinstance(each, Value)), key=lambda each: each.type.lanes)
    return [widest.code.value(each, Type(widest.type.element, lanes or widest.type.lanes)) for each in operands]


def apply(operation: str, *operands: Operand) -> Value:
    values = _unify(*operands)
    return values[0].code.emit(f"{operation} {', '.join(map(str, values))} : {values[0].type}", values[0].type)


def _binary(for_floats: str, for_integers: str, left: Operand, right: Operand) -> Value:
    a, b = _unify(left, right)
    return apply(f"arith.{for_floats if a.type.is_float else for_integers}", a, b)


def _compare(for_floats: str, for_integers: str, left: Value, right: Operand) -> Value:
    a, b = _unify(left, right)
    operation = f"cmpf {for_floats}" if a.type.is_float else f"cmpi {for_integers}"
    return a.code.emit(f"arith.{operation}, {a}, {b} : {a.type}", a.type.of("i1"))


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    a, b = _unify(yes, no, lanes=condition.type.lanes)
    return a.code.emit(f"arith.select {condition}, {a}, {b} : {condition.type}, {a.type}", a.type)


def at_least(value: Value, floor: Operand) -> Value:
    """Keeps a NaN in `value` and ignores one in `floor`, which is one instruction on x86, unlike IEEE's maximum."""
    return where(value < floor, floor, value)


def at_most(value: Value, ceiling: Operand) -> Value:
    return where(value > ceiling, ceiling, value)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c` on vectors, rounded once."""
    return apply("vector.fma", a, b, c)


def paired(low: Value, high: Value, rounding: int = 0) -> Value:
    """Two f32 vectors as the halves of each lane, in bf16."""
    first, second = (half.cast("bitcast", "i32") + rounding for half in (low, high))
    return ((first >> 16) | (second & -0x10000)).cast("bitcast", "f32")


def dot_pairs(a: Value, b: Value, c: Value) -> Value:
    """As `fma`, where each lane of `a` and `b` holds the bits of two bf16 values. Needs `VectorUnit.bf16_dot`."""
    a, b, c = _unify(a, b, c)
    types = f"({c.type}, {c.type}, {c.type}) -> {c.type}"
    # IREE 3.14 turns every bf16 type into i16, so LLVM's intrinsic cannot be given its operands.
    return c.code.emit(f'llvm.inline_asm "vdpbf16ps $3, $2, $0", "=v,0,v,v" {c}, {a}, {b} : {types}', c.type)


def dot_integers(kind: str | None, a: Value, b: Value, c: Value) -> Value:
    """As `fma`, where each lane of `a` and `b` holds several integers. `kind` is a `VectorUnit.integer_dot`."""
    a, b, c = _unify(a, b, c)
    if kind == "pairs":
        types = f"({c.type}, {c.type}) -> {c.type}"
        return c + c.code.emit(f'llvm.inline_asm "vpmaddwd $2, $1, $0", "=v,v,v" {a}, {b} : {types}', c.type)
    code = (
        '"vpdpbusd $3, $2, $0", "=v,0,v,v"' if kind == "unsigned bytes" else '"sdot $0.4s, $2.16b, $3.16b", "=w,0,w,w"'
    )
    return c.code.emit(f"llvm.inline_asm {code} {c}, {a}, {b} : ({c.type}, {c.type}, {c.type}) -> {c.type}", c.type)


def intrinsic(name: str, value: Value) -> Value:
    """A function of MLIR's math dialect."""
    return apply(f"math.{name}", value)


def sqrt(value: Value) -> Value:
    return intrinsic("sqrt", value)


def log(value: Value) -> Value:
    return intrinsic("log", value)


def copysign(magnitude: Value, sign: Value) -> Value:
    return apply("math.copysign", magnitude, sign)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Lanes of `a` and then `b`, by position."""
    type = Type(a.type.element, len(picks))
    return a.code.emit(f"vector.shuffle {a}, {b} {list(picks)} : {a.type}, {b.type}", type)
