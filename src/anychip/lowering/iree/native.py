"""Cross from torch ops to IREE's own: builtin tensors, index arithmetic, reshapes and kernel launches."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anychip.core.shapes import Dim, Product, TensorType, product
from anychip.kernels import cache_types, sites
from anychip.kernels.launch import Launch, Sizes, VectorCode
from anychip.lowering.ir import strides, tensors
from anychip.lowering.ir.graph import Value
from anychip.lowering.ir.rewriter import Builder, Text
from anychip.lowering.iree import executables


@dataclass(frozen=True)
class Index:
    """A size at run time. Arithmetic on it adds ops, so a kernel's formulas work on it as they do on integers."""

    b: Builder
    value: Value

    def _with(self, name: str, *operands: Any) -> "Index":
        return Index(self.b, self.b.create(f"arith.{name}", [index(self.b, x) for x in operands], ["index"])[0])

    def __add__(self, other: Any) -> "Index":
        return self._with("addi", self, other)

    def __sub__(self, other: Any) -> "Index":
        return self._with("subi", self, other)

    def __rsub__(self, other: Any) -> "Index":
        return self._with("subi", other, self)

    def __mul__(self, other: Any) -> "Index":
        return self._with("muli", self, other)

    def __floordiv__(self, other: Any) -> "Index":
        return self._with("floordivsi", self, other)

    def __rfloordiv__(self, other: Any) -> "Index":
        return self._with("floordivsi", other, self)

    def __gt__(self, other: Any) -> "Index":
        """1 if it is greater, and otherwise 0."""
        return self._with("minsi", self._with("maxsi", self - other, 0), 1)

    __radd__, __rmul__ = __add__, __mul__


def index(b: Builder, size: Dim | Index | Value) -> Value:
    if isinstance(size, Index):
        return size.value
    if isinstance(size, Product) and size in b.indices:
        return b.indices[size]
    if isinstance(size, int):
        return b.create("arith.constant", [], ["index"], value=Text(f"{size} : index"))[0]
    return b.create("arith.index_cast", b.create("torch_c.to_i64", [b.operand(size)], ["i64"]), ["index"])[0]


def builtin(b: Builder, x: Value) -> Value:
    return b.create("torch_c.to_builtin_tensor", [x], [x.type.builtin()])[0]


def from_builtin(b: Builder, x: Value, kind: TensorType) -> Value:
    return b.create("torch_c.from_builtin_tensor", [x], [kind])[0]


def dynamic_sizes(b: Builder, kind: TensorType) -> list[Value]:
    return [index(b, dim) for dim in kind.shape if not isinstance(dim, int)]


def _segments(*groups: Sequence[Value]) -> Text:
    return Text(f"array<i32: {', '.join(str(len(group)) for group in groups)}>")


def reshape(b: Builder, x: Value, kind: TensorType, sizes: Sequence[Any]) -> Value:
    """IREE's reshape. `sizes` are the view's own arguments, of which one may be -1."""
    old = [
        index(b, b.aten("size.int", x, axis, result="!torch.int"))
        for axis, dim in enumerate(x.shape)
        if not isinstance(dim, int)
    ]
    new = []
    for dim, size in zip(kind.shape, sizes, strict=True):
        if isinstance(dim, int):
            continue
        if size != -1:
            new.append(index(b, size))
            continue
        remaining = Index(b, index(b, product(x.shape)))
        for other in sizes:
            remaining = remaining if other == -1 else remaining // Index(b, index(b, other))
        new.append(remaining.value)
    groups = ([builtin(b, x)], old, new)
    operands = [value for group in groups for value in group]
    return from_builtin(
        b, b.create("flow.tensor.reshape", operands, [kind.builtin()], operandSegmentSizes=_segments(*groups))[0], kind
    )


def barrier(b: Builder, x: Value, like: Value | None = None) -> Value:
    """The same tensor, through which IREE neither folds nor fuses. `like` has the same sizes, and is asked for them."""
    hidden = b.create("util.optimization_barrier", [builtin(b, x)], [x.type.builtin()])
    axes = [axis for axis, dim in enumerate(x.shape) if not isinstance(dim, int)]
    if sizes := [index(b, b.aten("size.int", like or x, axis, result="!torch.int")) for axis in axes]:
        hidden = b.create("flow.tensor.tie_shape", [*hidden, *sizes], [x.type.builtin()])
    return from_builtin(b, hidden[0], x.type)


def call(b: Builder, symbol: str, definition: str, inputs: Sequence[Value], kind: TensorType) -> Value:
    """Call a function on builtin tensors, which IREE inlines."""
    b.declare(symbol, definition)
    operands = [builtin(b, x) for x in inputs]
    return from_builtin(b, b.create("func.call", operands, [kind.builtin()], callee=Text(f"@{symbol}"))[0], kind)


@dataclass(frozen=True)
class Scratch:
    """A launch's scratch buffer: a builtin tensor of bytes."""

    value: Value
    size: Value


def launch(
    b: Builder,
    kernels: Sequence[tuple[sites.Site | None, Launch]],
    buffers: Mapping[str, Value | Scratch],
    sizes: Mapping[str, Dim],
    kinds: Sequence[TensorType],
    into: Value | None = None,
    rows: sites.Band | None = None,
) -> tuple[list[Value], Scratch | None]:
    """Dispatch the kernels of one site.

    Several kernels are for the bands, stages or cache types of a site. Each gets the results, of `kinds`, in turn.

    All bands but one get an empty grid. A stage may read the last one's scratch buffer as `partials`. The first result
    is `into`, changed in place, if that is given. With `rows`, nothing is launched for other numbers of rows.
    """
    if not isinstance(kernels[0][1].code, VectorCode):
        read = {name for _, kernel in kernels for name in kernel.inputs}
        buffers = {name: _aligned(b, x) if isinstance(x, Value) and name in read else x for name, x in buffers.items()}
    sizes = {**sizes, **kernels[0][1].dims}
    known = {name: dim if isinstance(dim, int) else Index(b, index(b, dim)) for name, dim in sizes.items()}
    # A result is written into a tensor of its own. IREE would otherwise place it inside a concatenation that follows,
    # at any offset, and kernels rely on their buffers' alignment.
    results = [builtin(b, into)] if into else []
    for kind in kinds[len(results) :]:
        results += b.create("flow.tensor.alloca", dynamic_sizes(b, kind), [kind.builtin()])
    for site, kernel in kernels:
        runs = sites.serves(site, known) * cache_types.serves(site, known) * (rows.holds(known["rows"]) if rows else 1)
        results, scratch = _dispatch(b, kernel, buffers, known, runs, results, kinds)
        buffers = {**buffers, "partials": scratch} if scratch else buffers
    return [from_builtin(b, result, kind) for result, kind in zip(results, kinds, strict=True)], scratch


def _aligned(b: Builder, x: Value) -> Value:
    """A GPU's kernel loads 16 bytes at a time. IREE would drop a plain copy, so this one multiplies by a hidden 1."""
    if not strides.may_be_misaligned(x, 16):
        return x
    one = barrier(b, tensors.full(b, TensorType((), x.dtype), 1))
    return tensors.elementwise(b, "logical_and" if x.dtype == "bool" else "mul.Tensor", x, one)


def _all_or_none(counts: Sequence[Any]) -> list[Any]:
    """The grid, with all axes zero if one is.

    CUDA refuses a grid with an empty axis, and IREE 3.14 skips one only if all three are.
    """
    if any(isinstance(count, int) and count <= 0 for count in counts):
        return [0, 0, 0]
    filled = [count > 0 for count in counts if not isinstance(count, int)]
    return [functools.reduce(operator.mul, filled, count) for count in counts]


def _dispatch(
    b: Builder,
    kernel: Launch,
    buffers: Mapping[str, Value | Scratch],
    known: Sizes,
    runs: int | Index,
    tied: Sequence[Value],
    kinds: Sequence[TensorType],
) -> tuple[list[Value], Scratch | None]:
    scalars = [index(b, known[name]) for name in kernel.sizes]
    if not isinstance(kernel.code, VectorCode):
        scalars = [b.create("arith.index_cast", [scalar], ["i32"])[0] for scalar in scalars]
    inputs = [buffers[name] for name in kernel.inputs]
    results = [kind.builtin() for kind in kinds]
    result_sizes = [size for kind in kinds for size in dynamic_sizes(b, kind)]
    ties = [*range(len(inputs), len(inputs) + len(tied)), *[-1] * bool(kernel.scratch)]
    arguments = [*(x.value if isinstance(x, Scratch) else builtin(b, x) for x in inputs), *tied]
    argument_sizes = [n for x in inputs for n in ([x.size] if isinstance(x, Scratch) else dynamic_sizes(b, x.type))]
    argument_sizes += result_sizes
    if kernel.scratch:
        results.append("tensor<?xi8>")
        result_sizes.append(index(b, kernel.scratch(known) * runs))
    counts = [count if runs == 1 else count * runs for count in kernel.grid(known)]
    grid = [index(b, count) for count in (counts if isinstance(kernel.code, VectorCode) else _all_or_none(counts))]
    groups = (grid, [*arguments, *scalars], argument_sizes, result_sizes)
    outputs = b.create(
        "flow.dispatch",
        [value for group in groups for value in group],
        results,
        entry_points=Text(f"[{executables.entry_point(kernel)}]"),
        operandSegmentSizes=_segments(*groups),
        tied_operands=Text(f"[{', '.join(f'{place} : index' for place in ties)}]"),
    )
    return list(outputs[: len(tied)]), Scratch(outputs[-1], result_sizes[-1]) if kernel.scratch else None
