"""The right side of a product: weights in panels, which are widened or unpacked in registers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from anychip.kernels.cpu.buffers import Buffer, Matrix
from anychip.kernels.cpu.function import Function
from anychip.kernels.cpu.tiles import add_outer_product
from anychip.kernels.cpu.values import Index, Value, dot_pairs
from anychip.weights.layouts import PAIRED_PANELS, PANELS

PANEL = PANELS.panel


@dataclass(frozen=True)
class Slab:
    first: Index  # of its inputs
    depth: Index
    runs: int = 1  # a row's inputs are this many runs of `depth`,
    run_pitch: int = 0  # this far apart


class Panels(ABC):
    """A vector of weights is named by its first output. Each output sums over `inputs` elements of a row."""

    f: Function
    inputs: int
    operand = "f32"  # the type that rows must be given in
    sums = "f32"
    step = 1  # a slab starts at a multiple of this
    note = ""  # for the configuration's name

    @abstractmethod
    def at(self, output: Value, input: Index) -> Buffer: ...

    @abstractmethod
    def multiply(
        self, x: Matrix, height: int, slab: Slab, outputs: Sequence[Value], ahead: Buffer | None
    ) -> list[Value]:
        """A tile's sums, by row. Meanwhile it prefetches as much from `ahead` on as it reads for one vector."""

    def scaled(self, row: Index, output: Index, total: Value, mask: Value | None) -> Value:
        """A finished sum, as the number that it stands for."""
        return total


class FloatPanels(Panels):
    def __init__(self, f: Function, dtype: str, inputs: int, paired: bool) -> None:
        """With `paired`, every slab is even."""
        self.f, self.inputs = f, inputs
        layout = PAIRED_PANELS if paired and dtype == "bf16" else PANELS
        self.step, self.weight = layout.group, f.input("weight", dtype, layout)
        if self.step == 2 and f.unit.bf16_dot:
            self.operand, self.note = "bf16", ", bf16 dot products"

    def at(self, output: Value, input: Index) -> Buffer:
        return self.weight + ((output // PANEL * self.inputs + input) * PANEL + output % PANEL * self.step)

    def multiply(
        self, x: Matrix, height: int, slab: Slab, outputs: Sequence[Value], ahead: Buffer | None
    ) -> list[Value]:
        f, columns = self.f, [self.at(output, slab.first) for output in outputs]
        totals = [f.splat(0)] * (height * len(outputs))
        for run in f.range(0, slab.runs, carry=totals):
            for step in f.range(0, slab.depth, self.step, carry=totals):
                place = (run * slab.depth + step) * PANEL
                inputs = [x.row(row) + (run * slab.run_pitch + step) for row in range(height)]
                if ahead:
                    ahead.prefetch(place)
                if self.operand == "bf16":
                    weights = [column.pairs(place) for column in columns]
                    add_outer_product(totals, (row.pair(0) for row in inputs), weights, dot_pairs)
                    continue
                for half in range(self.step):
                    weights = [self._widened(column + place, half) for column in columns]
                    add_outer_product(totals, (row[half] for row in inputs), weights)
        return totals

    def _widened(self, weights: Buffer, half: int) -> Value:
        if self.step == 1:
            return weights.load()
        bits = weights.pairs().cast("bitcast", "i32")
        return (bits & -0x10000 if half else bits << 16).cast("bitcast", "f32")
