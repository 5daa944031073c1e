"""The steps of a recurrent layer, with a workgroup for each direction of each sequence.

The state is in shared memory. At each step a thread makes four sums at a time, and then updates its own units.
"""

from collections.abc import Callable, Iterator

from anychip.core.records import replace
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import Spirv
from anychip.kernels.dsl import cells, native
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Value, at_most, where
from anychip.kernels.features import CELLS, FLOATS, SEQUENCES
from anychip.kernels.launch import Declined, Launch, TripCount
from anychip.kernels.registry import register
from anychip.kernels.sites import Recurrence
from anychip.weights.layouts import PANELS

_UNROLLED = 16


@register(Recurrence, "spirv", supports=[FLOATS, *CELLS, *SEQUENCES])
def recurrence(site: Recurrence, family: Spirv) -> Launch | Declined:
    fours = ceil_div(len(site.gates) * site.units, 4)
    f = Shader(site.sizes, min(max(power_of_two(fours), 32), family.max_threads))
    layer = _Layer(f, site)
    batch, length = f.size("batch"), f.size("length")
    with f.workgroup(batch * site.directions) as number:
        side, sequence = number % site.directions, number // site.directions
        start = (side * batch + sequence) * site.width
        for place in layer.own(site.width):
            layer.kept.store(place, layer.state.load(start + place))
        f.barrier()
        for step in f.range(0, length):
            layer.step(side, sequence, cells.position(f, site, side, step))
        for place in layer.own(site.width):
            layer.final.store(start + place, layer.kept.load(place))
    if 4 * layer.floats > family.shared_memory:
        return Declined(f"the sums of {site.units} units do not fit in {family.shared_memory} bytes of shared memory")
    turns = layer.turns
    steps = TripCount(turns * (length + 1)) if isinstance(length, int) else TripCount(turns, "length", turns)
    config = f"{f.threads} threads for each sequence"
    launch = f.finish("recurrence", config, lambda n: n["batch"] * site.directions, steps, results=2)
    return replace(launch, layouts={name: PANELS for name in ("weight", "projection") if name in launch.inputs})


class _Layer:
    """The generator of a step. It counts the shared memory that it uses, and the turns of its loops."""

    def __init__(self, f: Shader, site: Recurrence) -> None:
        self.f, self.site, self.floats, self.turns = f, site, 0, 1
        self.gates, self.weight = f.buffer("gates", site.dtype), f.buffer("weight", site.dtype, 4)
        self.projection = f.buffer("projection", site.dtype, 4) if site.projection else None
        self.bias = f.buffer("bias", site.dtype) if site.bias else None
        self.state, self.lengths = f.buffer("state", "f32"), f.buffer("lengths", "i32") if site.lengths else None
        self.out, self.final = f.buffer("out", site.dtype), f.buffer("final", "f32")
        self.kept = self._shared(site.width)

    def _shared(self, count: int) -> Memory:
        self.floats += count
        return self.f.shared(count, vectors=False)

    def own(self, count: int) -> Iterator[Value]:
        """This thread's numbers under `count`."""
        for first in range(0, count, self.f.threads):
            with self.f.when((number := self.f.thread + first) < count):
                yield number

    def step(self, side: Value, sequence: Value, time: Value) -> None:
        f, site, kept = self.f, self.site, self.kept
        row, carried = cells.row_of(f, site, side, time, sequence), site.width - site.units
        running = time < self.lengths.index(sequence) if self.lengths else None
        middle = self._shared(site.units) if site.phases > 1 else kept

        def given(gate: str, unit: Value) -> Value:
            return self.gates.load((row * len(site.gates) + site.gates.index(gate)) * site.units + unit)

        def keep(place: Value, value: Value) -> None:
            kept.store(place, value if running is None else where(running, value, kept.load(place)))

        def emit(unit: Value, hidden: Value) -> None:
            self.out.store(row * site.hidden + unit, hidden if running is None else where(running, hidden, 0))
            keep(unit, hidden)

        if site.cell == "gru_reset_first":
            sums = self._gate_sums(side, site.gates[:2], kept)
            for unit in self.own(site.units):
                middle.store(unit, _sigmoid(given("r", unit) + sums["r"](unit)) * kept.load(unit))
            f.barrier()
            sums |= self._gate_sums(side, "n", middle)
        else:
            sums = self._gate_sums(side, site.gates, kept)
        for unit in self.own(site.units):
            inputs, past = {gate: given(gate, unit) for gate in sums}, {gate: sums[gate](unit) for gate in sums}
            hidden, *memory = cells.next_state(site, inputs, past, kept.load(unit + carried), _sigmoid, native.tanh)
            (middle.store if self.projection else emit)(unit, hidden)
            for value in memory:
                keep(unit + carried, value)
        f.barrier()
        if self.projection:
            read = self._multiply(self.projection, middle, site.units, side * site.hidden, site.hidden)
            for unit in self.own(site.hidden):
                emit(unit, read(unit))
            f.barrier()

    def _gate_sums(self, side: Value, gates: str, x: Memory) -> dict[str, Callable[[Value], Value]]:
        """The products of `x` for some neighbouring gates, with their biases."""
        site, bias = self.site, self.bias
        first = (side * len(site.gates) + site.gates.index(gates)) * site.units
        read = self._multiply(self.weight, x, site.hidden, first, len(gates) * site.units)

        def at(offset: int) -> Callable[[Value], Value]:
            return lambda unit: read(unit + offset) + bias.load(first + offset + unit) if bias else read(unit + offset)

        return {gate: at(n * site.units) for n, gate in enumerate(gates)}

    def _multiply(self, weight: Memory, x: Memory, depth: int, first: Value, rows: int) -> Callable[[Value], Value]:
        """The products of `x` with so many rows of `weight`, from number `first` on, for any thread to read."""
        f, per_panel, whole = self.f, PANELS.panel // 4, depth - depth % _UNROLLED
        fours = ceil_div(rows, 4) + bool(self.site.units % 4 or rows % 4)  # the rows may start inside one
        sums = self._shared(4 * fours)
        self.turns += (ceil_div(fours, f.threads) + 1) * (depth // _UNROLLED + 2)  # a loop's end counts as a turn
        for number in f.range(f.thread, fours, f.threads):
            four, total = at_most(first // 4 + number, (first + rows - 1) // 4), [f.splat(0)]
            top = four // per_panel * (depth * per_panel) + four % per_panel
            for start in f.range(0, whole, _UNROLLED, total):
                for column in (start + n for n in range(_UNROLLED)):
                    total[0] += weight.load(top + column * per_panel) * x.load(column)
            for rest in range(whole, depth):
                total[0] += weight.load(top + rest * per_panel) * x.load(rest)
            for lane, part in enumerate(f.parts(total[0])):
                sums.store(4 * number + lane, part)
        f.barrier()
        return lambda row: sums.load(first % 4 + row)


def _sigmoid(x: Value) -> Value:
    return native.times_sigmoid(1.0, x)
