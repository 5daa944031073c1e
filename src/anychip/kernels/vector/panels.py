"""The right side of a GEMM: weights in panels, which are widened or unpacked in registers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from anychip.kernels.dsl.buffers import Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.tiles import add_outer_product
from anychip.kernels.dsl.values import Index, Value, dot_pairs
from anychip.weights.layouts import PAIRED_PANELS, PANELS

PANEL = PANELS.panel
Step = tuple[Value, int, list[Value]]  # an input, as the loop's counter and a constant, and its weights


@dataclass(frozen=True)
class Slab:
    """A block of a GEMM's reduction axis."""

    first: Index  # of its inputs
    depth: Index
    runs: Index = 1  # a row's inputs are this many runs of `depth`, each in a place of its own

    @property
    def extent(self) -> Index:
        return self.depth * self.runs


def add_pairs(totals: list[Value], inputs: Sequence[Buffer], weights: Sequence[Value]) -> None:
    add_outer_product(totals, (row.pair(0) for row in inputs), weights, dot_pairs)


class Panels(ABC):
    """The right side of a GEMM.

    A vector of weights is named by its first output. Each output sums over `inputs` elements of a row.
    """

    f: Function
    inputs: int
    operand = "f32"  # the type that rows must be given in
    sums = "f32"
    step = 1  # a slab starts at a multiple of this
    pitch = PANEL  # stored elements for each input
    laborious = False  # to unpack, so that tall tiles should share the work
    note = ""  # for the configuration's name

    @abstractmethod
    def at(self, output: Value, input: Index) -> Buffer: ...

    @abstractmethod
    def weights(self, slab: Slab, outputs: Sequence[Value], carry: list[Value]) -> Iterator[Step]:
        """A loop over one run of inputs. It yields once for each input that it has unrolled."""

    def add(self, totals: list[Value], inputs: Sequence[Buffer], weights: Sequence[Value]) -> None:
        add_outer_product(totals, (row[0] for row in inputs), weights)

    def settled(self, total: Value) -> Value:
        """A slab's sum, fit to be added to another's."""
        return total

    def scaled(self, row: Index, output: Index, total: Value, mask: Value | None) -> Value:
        """A finished sum, as the number that it stands for."""
        return total


class FloatPanels(Panels):
    """Float weights in panels."""

    def __init__(self, f: Function, dtype: str, inputs: int, paired: bool, name: str = "weight") -> None:
        """With `paired`, every slab is even."""
        self.f, self.inputs = f, inputs
        layout = PAIRED_PANELS if paired and dtype == "bf16" else PANELS
        self.step, self.weight = layout.group, f.input(name, dtype, layout)
        if self.step == 2 and f.unit.bf16_dot:
            self.operand, self.note = "bf16", ", bf16 dot products"

    def at(self, output: Value, input: Index) -> Buffer:
        return self.weight + ((output // PANEL * self.inputs + input) * PANEL + output % PANEL * self.step)

    def weights(self, slab: Slab, outputs: Sequence[Value], carry: list[Value]) -> Iterator[Step]:
        columns = [self.at(output, slab.first) for output in outputs]
        for first in self.f.range(0, slab.depth, self.step, carry):
            if self.operand == "bf16":
                yield first, 0, [column.pairs(first * PANEL) for column in columns]
                continue
            for half in range(self.step):
                yield first, half, [self._widened(column + first * PANEL, half) for column in columns]

    def _widened(self, weights: Buffer, half: int) -> Value:
        if self.step == 1:
            return weights.load()
        bits = weights.pairs().cast("bitcast", "i32")
        return (bits & -0x10000 if half else bits << 16).cast("bitcast", "f32")

    def add(self, totals: list[Value], inputs: Sequence[Buffer], weights: Sequence[Value]) -> None:
        if self.operand == "bf16":
            add_pairs(totals, inputs, weights)
        else:
            super().add(totals, inputs, weights)
