"""A model as plain values: MLIR without weights, how to make each weight, and how to call it.

These classes are also part of a file's schema. Each field has a wire name, which is fixed whatever it is called here.
"""

import math
from typing import Any, Literal

from msgspec import Struct, field

# A size, or a Python expression over the signature's symbols, or "?" when only running the model tells.
Dim = int | str
STORED = "stored"  # the transform of a weight that only its file has. Its input is the weight that it stands for.
KEPT_WEIGHTS = "anychip.kept_weights"  # in the reflection of `main`: the keys of the weights that calls read
STOP = "anychip.fault "  # and then the number of a fault, in the error of a call that the host ended early
TRIP_COUNT_FUNCTION = (
    "take_most_steps"  # in a module that counts them: the most loop steps of a thread since it last ran
)


class Origin(Struct, frozen=True):
    """The source of an op: the module's path in the model, and the line of the model's code."""

    module: str = field(name="module", default="")
    file: str = field(name="file", default="")
    line: int = field(name="line", default=0)

    def __str__(self) -> str:
        return f"in {self.module or 'the top module'}" + (f" ({self.file}:{self.line})" if self.line else "")


class TensorSpec(Struct, frozen=True):
    """The name, type and shape of an input or an output."""

    name: str = field(name="name")
    dtype: str = field(name="dtype")
    shape: tuple[Dim, ...] = field(name="shape")

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Tree(Struct, frozen=True):
    """The nesting of an argument or a result.

    `value` is a tensor's position, a constant, an expression for a size, or a named tuple's name.
    """

    kind: Literal["tensor", "constant", "size", "tuple", "list", "dict", "namedtuple"] = field(name="kind")
    value: Any = field(name="value", default=None)
    children: tuple["Tree", ...] = field(name="children", default=())
    keys: tuple[str | int, ...] = field(name="keys", default=())


class Parameter(Struct, frozen=True):
    """One of a method's parameters."""

    name: str = field(name="name")
    tree: Tree = field(name="tree")
    positional: bool = field(name="positional", default=True)
    required: bool = field(name="required", default=True)
    fill: int | None = field(name="fill", default=None)  # an optional tensor that is left out is filled with this


class Symbol(Struct, frozen=True):
    """A dynamic size and its range."""

    name: str = field(name="name")
    min_size: int = field(name="min", default=1)
    max_size: int | None = field(name="max", default=None)


class Signature(Struct, frozen=True):
    """How a program is called. The compiled function takes `inputs`, then `state`.

    It returns `outputs`, the new value of each of `mutated_inputs`, the new `state`, and then, if there are `faults`,
    a vector with an i32 for each, which is not zero if it happened. Last it returns its inputs, and the old state if
    there are faults: that is free, and keeps IREE from reusing their memory, which is the caller's. It may also
    end early with a fault, by an error that holds `STOP`.

    `state` is what this function uses of the file's state. It returns each of `read_only` unchanged. It may write into
    each of `in_place`, which a fault leaves unchanged too, and does not return the old value of those.

    The last `donated` inputs are not the caller's to keep: the last outputs are their new values, in the same memory.
    """

    parameters: tuple[Parameter, ...] = field(name="parameters")
    result: Tree = field(name="result")
    inputs: tuple[TensorSpec, ...] = field(name="inputs")
    outputs: tuple[TensorSpec, ...] = field(name="outputs")
    symbols: tuple[Symbol, ...] = field(name="symbols", default=())
    # Python expressions over the symbols, which must all hold.
    conditions: tuple[str, ...] = field(name="conditions", default=())
    mutated_inputs: tuple[int, ...] = field(name="mutated_inputs", default=())
    state: tuple[str, ...] = field(name="state", default=())  # the weights that hold each mutated buffer's first value
    faults: tuple[str, ...] = field(name="faults", default=())
    donated: int = field(name="donated", default=0)
    read_only: tuple[str, ...] = field(name="read_only_state", default=())
    in_place: tuple[str, ...] = field(name="in_place_state", default=())

    @property
    def overwritten(self) -> tuple[int, ...]:
        """The positions of the arguments that the function may write into."""
        count = len(self.inputs)
        return *range(count - self.donated, count), *(count + self.state.index(name) for name in self.in_place)

    @property
    def result_names(self) -> list[str]:
        """The names of the outputs, the mutated inputs and the state."""
        return [*(spec.name for spec in self.outputs), *(self.inputs[n].name for n in self.mutated_inputs), *self.state]


class Source(Struct, frozen=True):
    """One of the module's own tensors."""

    names: tuple[str, ...] = field(name="names")  # a tied weight has several
    dtype: str = field(name="dtype")
    shape: tuple[int, ...] = field(name="shape")
    constant: bool = field(name="constant", default=False)  # `state_dict()` does not hold it, so the file always does
    attribute: str = field(name="attribute", default="")  # the module's name for state that it keeps in no buffer


class Derivation(Struct, frozen=True):
    """How a weight is made: a source by name, or one of the transforms in `weights.derivations`, applied to others."""

    transform: str = field(name="step")
    dtype: str = field(name="dtype")
    shape: tuple[int, ...] = field(name="shape")
    inputs: tuple["Derivation", ...] = field(name="inputs", default=())
    options: dict[str, Any] = field(name="options", default_factory=dict)

    @staticmethod
    def of(source: Source, dtype: str | None = None) -> "Derivation":
        return Derivation("source", dtype or source.dtype, source.shape, options={"name": source.names[0]})

    def reshaped(self, *shape: int) -> "Derivation":
        return (
            self if shape == self.shape else Derivation("reshape", self.dtype, shape, (self,), {"shape": list(shape)})
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def source_names(self) -> list[str]:
        if self.transform == "source":
            return [self.options["name"]]
        return [name for derivation in self.inputs for name in derivation.source_names()]


class Program(Struct, frozen=True):
    """A model's computation, apart from its weights.

    The function `main` in `mlir` refers to each of `weights` by name.
    """

    mlir: str = field(name="mlir")
    signature: Signature = field(name="signature")
    weights: dict[str, Derivation] = field(name="weights")
    sources: dict[str, Source] = field(name="sources")  # by first name
    precision: str = field(name="precision", default="f32")  # the narrowest float type that it computes in
    # "int8" and "fp8", if some layers round their inputs to those.
    rounds: tuple[str, ...] = field(name="rounds", default=())

    @property
    def arithmetic(self) -> tuple[str, ...]:
        """The narrowest types that it multiplies in."""
        return self.precision, *self.rounds

    @property
    def takes_other_weights(self) -> bool:
        transforms = {derivation.transform for derivation in self.weights.values()}
        return STORED not in transforms and not all(map(self.is_constant, self.weights))

    def reads_constants(self, weight: str) -> bool:
        """Whether a constant has a part in `weight`. Those are an entry's own."""
        return any(self.sources[name].constant for name in self.weights[weight].source_names())

    def is_constant(self, weight: str) -> bool:
        """Whether `weight` can be made without a checkpoint."""
        derivation = self.weights[weight]
        return derivation.transform != STORED and all(self.sources[name].constant for name in derivation.source_names())
