"""The sizes at which a model is checked, and what a call costs at each, so that the check stays within a budget."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, fx

from anychip.core import sizes
from anychip.core.program import Dim, Signature
from anychip.frontend.fx.editing import value_of
from anychip.frontend.fx.regions import ENDLESS, Loop, bodies_of
from anychip.frontend.fx.symbols import UNKNOWN, Symbols, expression_of

Sizes = dict[str, int]

_MAX_LENGTH = 67  # past one tile of every kernel, with a tail
_PER_ELEMENT, _PER_ARGUMENT = 50, 300  # multiply-adds that take as long as computing one, or as making and comparing it
_PER_TURN = 200_000  # the same, for Python's share of an op in a loop
_MAX_ELEMENTS, _MAX_STEP = 1 << 25, 4096
_FREE = {"view", "permute", "expand", "slice", "select", "squeeze", "unsqueeze", "alias"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "argmax", "argmin", "sort", "topk"}
_JUMPS = _COMPARISONS | {"floor", "ceil", "round", "trunc", "sign", "remainder", "fmod", "_to_copy"}
_PER_STEP = 1_000_000  # of a recurrent layer, which PyTorch takes op by op however small it is


class Workloads:
    """The cost model of a method, and the sizes to check it at."""

    def __init__(self, signature: Signature, example: Mapping[str, int], graph: fx.Graph, symbols: Symbols):
        self.signature, self.example = signature, dict(example)
        self._batches = {spec.shape[0] for spec in signature.inputs if spec.shape}
        self._symbols, self._dims = symbols, dict[Any, Dim]()
        self._terms = Counter[tuple[Dim, ...]]()  # for each product of sizes, its operations
        self._tensors: set[tuple[Dim, ...]] = set()
        self.has_jumps = False  # whether a small change to a float can change a result by much
        self._noisy: set[fx.Node] = set()  # computed from float inputs or weights, and not from positions alone
        self._read(graph, ())
        for spec in (*signature.inputs, *signature.outputs):
            self._terms[spec.shape] += _PER_ARGUMENT

    def _read(self, graph: fx.Graph, turns: tuple[Dim, ...]) -> None:
        """`turns` has the count of each loop that the graph is in."""
        for node in graph.nodes:
            value = node.meta.get("val")
            given = node.op == "placeholder" and isinstance(value, Tensor) and value.is_floating_point()
            if (given and not _is_small_constant(node)) or self._noisy.intersection(node.all_input_nodes):
                self._noisy.add(node)
            if node.op == "call_function" and isinstance(value, Tensor):
                self._count(node, value, turns)
            elif getattr(node.target, "__name__", "") == "recurrence.default":
                gates, weight = map(value_of, node.args[:2])
                self._terms[self._shape(gates.shape[:2]) + turns] += _PER_STEP + 2 * weight.numel()
            elif getattr(node.target, "__name__", "") == "route.default":
                self.has_jumps = True
            for body in bodies_of(node):
                self._read(body, turns + self._turns(node))

    def _turns(self, region: fx.Node) -> tuple[Dim, ...]:
        if not isinstance(region.target, Loop):
            return ()
        return ("?",) if region.args[0] == ENDLESS else self._shape([value_of(region.args[0])])

    def _count(self, node: fx.Node, result: Tensor, turns: tuple[Dim, ...]) -> None:
        name = getattr(node.target, "__name__", "").partition(".")[0]
        operands = [
            value
            for each in node.args
            if isinstance(each, fx.Node) and isinstance(value := each.meta.get("val"), Tensor)
        ]
        if name in _FREE:
            return
        shape = self._shape(result.shape)
        self._tensors.add(shape)
        self._terms[turns] += _PER_TURN if turns else 0
        shape = turns + shape
        self._terms[shape] += _PER_ELEMENT
        if name in ("linear", "mm", "bmm", "matmul"):
            self._terms[shape + self._shape(operands[0].shape[-1:])] += 2
        elif name == "grouped_linear":
            weight, chosen, experts = value_of(node.args[1]), value_of(node.args[3]), value_of(node.args[5])
            self._terms[turns + self._shape(chosen.shape)] += 2 * weight.numel() // experts
        elif name == "convolution":
            self._terms[shape + self._shape(operands[1].shape[1:])] += 2
        elif name == "scaled_dot_product_attention":
            self._terms[shape + self._shape(operands[1].shape[-2:-1])] += 8
        if name in _JUMPS and operands and operands[0].is_floating_point() and node in self._noisy:
            self.has_jumps |= name != "_to_copy" or not result.is_floating_point()

    def _shape(self, shape: Any) -> tuple[Dim, ...]:
        for size in shape:
            if not isinstance(size, int) and expression_of(size) not in self._dims:
                self._dims[expression_of(size)] = self._symbols.estimate(size)
        return tuple(size if isinstance(size, int) else self._dims[expression_of(size)] for size in shape)

    def work(self, values: Mapping[str, int]) -> int:
        """About how many floating-point operations a call is worth."""
        return sum(count * _elements(shape, values) for shape, count in self._terms.items())

    def allows(self, values: Mapping[str, int]) -> bool:
        in_range = all(s.min_size <= values[s.name] <= (s.max_size or values[s.name]) for s in self.signature.symbols)
        return in_range and all(sizes.holds(condition, values) for condition in self.signature.conditions)

    def typical(self) -> Sizes:
        """The example's, cut down where they are large."""
        small = dict(self.example)
        for symbol in self.signature.symbols:
            trial = small | {symbol.name: min(small[symbol.name], 3 if symbol.name in self._batches else _MAX_LENGTH)}
            small = trial if self.allows(trial) else small
        return small

    def min_size(self) -> Sizes:
        return self.example | {symbol.name: symbol.min_size for symbol in self.signature.symbols}

    def breaking(self, condition: str, start: Sizes) -> Sizes | None:
        """Allowed sizes for which `condition` does not hold. One differs from `start`, by as little as it can."""
        trials = (
            start | {name: start[name] + sign * step}
            for step in range(1, _MAX_STEP)
            for name in sizes.symbols_in(condition)
            for sign in (-1, 1)
        )
        return next((each for each in trials if not sizes.holds(condition, each) and self.allows(each)), None)

    def growing(self, batches: bool) -> Iterator[Sizes]:
        """Ever larger sizes. Without `batches`, only lengths and sides grow, if any of those is dynamic."""
        start, symbols = self.typical(), self.signature.symbols
        grown = [symbol for symbol in symbols if batches or symbol.name not in self._batches] or symbols
        fewest = start | {symbol.name: symbol.min_size for symbol in symbols if symbol not in grown}
        last = start = fewest if self.allows(fewest) else start
        for factor in (round(2 ** (step / 2)) for step in range(2, 50)):
            for more in (1, 0, *range(-1, -33, -1)):  # an odd size leaves a tail, where the model takes one
                trial = start | {s.name: min(start[s.name] * factor, (s.max_size or 2**62) - 1) + more for s in grown}
                if self.allows(trial):
                    break
            else:
                continue
            if any(_elements(shape, trial) > _MAX_ELEMENTS for shape in self._tensors):
                return
            if any(trial[name] > last[name] for name in trial):
                yield (last := trial)

    def affordable(self, budget: float, batches: bool) -> list[Sizes]:
        """The sizes of `growing` whose work is within `budget`."""
        found = []
        for values in self.growing(batches):
            if self.work(values) > budget:
                break
            found.append(values)
        return found

    def named(self, values: Mapping[str, int]) -> Sizes:
        """`values`, with the other sizes that the program's IR names."""
        return {**values, **{name: int(sizes.evaluate(dim, values)) for name, dim in self._symbols.atoms().items()}}


def _is_small_constant(placeholder: fx.Node) -> bool:
    """Whether it is a constant vector, such as rotary frequencies. Export names buffers and constants so."""
    return placeholder.name.startswith(("b_", "c_")) and placeholder.meta["val"].ndim < 2


def _elements(shape: tuple[Dim, ...], values: Mapping[str, int]) -> int:
    unknown = max(values.values(), default=1)
    values = {**values, UNKNOWN: max(4 * unknown, _MAX_LENGTH)}
    return math.prod(unknown if size == "?" else max(int(sizes.evaluate(size, values)), 0) for size in shape)
