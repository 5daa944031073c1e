"""A model as plain values: MLIR without weights, how to make each weight, and how to call it.

These classes are also the schema of the file's manifest, so a field may be added, with a default, but not changed.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

# A size, or a Python expression over the signature's symbols, or "?" when only running the model tells.
Dim = int | str
STORED = "stored"  # the step of a weight that only its file has. Its input is the weight that it stands for.
STEPS_FUNCTION = "take_most_steps"  # in a module that counts them: the most loop steps of a thread since it last ran


@dataclass(frozen=True)
class Origin:
    """Where an op comes from: the module's path in the model, and the line of the model's code."""

    module: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"in {self.module or 'the top module'}" + (f" ({self.file}:{self.line})" if self.line else "")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[Dim, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Tree:
    """The nesting of an argument or a result.

    `value` is a tensor's position, a constant, an expression for a size, or a named tuple's name.
    """

    kind: Literal["tensor", "constant", "size", "tuple", "list", "dict", "namedtuple"]
    value: Any = None
    children: tuple["Tree", ...] = ()
    keys: tuple[str | int, ...] = ()


@dataclass(frozen=True)
class Parameter:
    """One of `forward`'s parameters."""

    name: str
    tree: Tree
    positional: bool = True
    required: bool = True
    fill: int | None = None  # an optional tensor that is left out is filled with this


@dataclass(frozen=True)
class Symbol:
    """A dynamic size and its range."""

    name: str
    least: int = 1
    most: int | None = None


@dataclass(frozen=True)
class Signature:
    """The compiled function takes `inputs`, then `state`.

    It returns `outputs`, the new value of each of `mutated_inputs`, the new `state`, and then, if there are `faults`,
    a vector with an i32 for each, which is not zero if it happened. Last it returns its inputs, and the old state if
    there are faults: that is free, and keeps IREE from reusing their memory, which is the caller's.

    The last `donated` inputs are not the caller's to keep: the last outputs are their new values, in the same memory.
    """

    parameters: tuple[Parameter, ...]
    result: Tree
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    symbols: tuple[Symbol, ...] = ()
    conditions: tuple[str, ...] = ()  # Python expressions over the symbols, which must all hold
    mutated_inputs: tuple[int, ...] = ()
    state: tuple[str, ...] = ()  # the weights that hold each mutated buffer's first value
    faults: tuple[str, ...] = ()
    donated: int = 0

    @property
    def result_names(self) -> list[str]:
        """Of the outputs, the mutated inputs and the state."""
        return [*(spec.name for spec in self.outputs), *(self.inputs[n].name for n in self.mutated_inputs), *self.state]


@dataclass(frozen=True)
class Source:
    """One of the module's own tensors."""

    names: tuple[str, ...]  # a tied weight has several
    dtype: str
    shape: tuple[int, ...]
    constant: bool = False  # `state_dict()` does not hold it, so the file always does


@dataclass(frozen=True)
class Recipe:
    """How a weight is made: a source by name, or a step applied to other recipes. `weights.recipes` has the steps."""

    step: str
    dtype: str
    shape: tuple[int, ...]
    inputs: tuple["Recipe", ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(source: Source, dtype: str | None = None) -> "Recipe":
        return Recipe("source", dtype or source.dtype, source.shape, options={"name": source.names[0]})

    def reshaped(self, *shape: int) -> "Recipe":
        return self if shape == self.shape else Recipe("reshape", self.dtype, shape, (self,), {"shape": list(shape)})

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def source_names(self) -> list[str]:
        if self.step == "source":
            return [self.options["name"]]
        return [name for recipe in self.inputs for name in recipe.source_names()]


@dataclass(frozen=True)
class Program:
    """The function `main` in `mlir` refers to each of `weights` by name."""

    mlir: str
    signatures: dict[str, Signature]
    weights: dict[str, Recipe]
    sources: dict[str, Source]  # by first name
    precision: str = "f32"  # the narrowest float type that it computes in
    rounds: tuple[str, ...] = ()  # "int8" and "fp8", if some layers round their inputs to those

    @property
    def signature(self) -> Signature:
        return self.signatures["main"]

    @property
    def arithmetic(self) -> tuple[str, ...]:
        """The narrowest types that it multiplies in."""
        return self.precision, *self.rounds

    @property
    def takes_other_weights(self) -> bool:
        steps = {recipe.step for recipe in self.weights.values()}
        return STORED not in steps and not all(map(self.is_constant, self.weights))

    def is_constant(self, weight: str) -> bool:
        """Whether `weight` can be made without a checkpoint."""
        recipe = self.weights[weight]
        return recipe.step != STORED and all(self.sources[name].constant for name in recipe.source_names())
