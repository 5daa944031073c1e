"""The steps of a recurrent layer, with a workgroup for each direction of each sequence.

The hidden state is in shared memory. At each step a thread makes four sums at a time, and then updates its own units.
"""

from anychip.core.records import replace
from anychip.core.sizes import ceil_div, power_of_two, round_up
from anychip.core.target import Spirv
from anychip.kernels.dsl import cells, native
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Value, at_most, where
from anychip.kernels.features import FLOATS, RECURRENCES
from anychip.kernels.launch import Declined, Launch, TripCount
from anychip.kernels.registry import register
from anychip.kernels.sites import Recurrence
from anychip.weights.layouts import PANELS

_UNROLLED = 16


@register(Recurrence, "spirv", supports=[FLOATS, *RECURRENCES])
def recurrence(site: Recurrence, family: Spirv) -> Launch | Declined:
    size, rows = site.hidden, len(site.gates) * site.hidden
    fours = ceil_div(rows, 4) + bool(rows % 4)  # the second direction's rows may start inside one
    if 4 * (4 * fours + size) > family.shared_memory:
        return Declined(f"the sums of {size} units do not fit in {family.shared_memory} bytes of shared memory")
    f = Shader(site.sizes, min(max(power_of_two(fours), 32), family.max_threads))
    gates, weight = f.buffer("gates", site.dtype), f.buffer("weight", site.dtype, 4)
    bias = f.buffer("bias", site.dtype) if site.bias else None
    state, lengths = f.buffer("state", "f32"), f.buffer("lengths", "i32") if site.lengths else None
    out, final = f.buffer("out", site.dtype), f.buffer("final", "f32")
    hidden, sums = f.shared(size, vectors=False), f.shared(4 * fours, vectors=False)
    batch, length, parts = f.size("batch"), f.size("length"), site.width // size

    with f.workgroup(batch * site.directions) as number:
        side, sequence = number % site.directions, number // site.directions
        start = (side * batch + sequence) * site.width
        # A thread that is past the last unit computes that one again, and stores nothing.
        places = [f.thread + first for first in range(0, size, f.threads)]
        units = [(at_most(place, size - 1), place < size) for place in places]
        kept = [state.load(start + part * size + unit) for unit, _ in units for part in range(parts)]
        for step in f.range(0, length, carry=kept):
            for (unit, is_own), value in zip(units, kept[::parts], strict=True):
                with f.when(is_own):
                    hidden.store(unit, value)
            f.barrier()
            _multiply(f, site, weight, hidden, sums, side * rows // 4, fours)
            f.barrier()
            time = cells.position(f, site, side, step)
            row = cells.row_of(f, site, side, time, sequence)
            running = time < lengths.index(sequence) if lengths else None
            for n, (unit, is_own) in enumerate(units):
                columns, before = [unit + gate for gate in range(0, rows, size)], kept[n * parts : (n + 1) * parts]
                inputs = [gates.load(row * rows + column) for column in columns]
                products = [sums.load(side * rows % 4 + column) for column in columns]
                if bias:
                    products = [x + bias.load(side * rows + at) for x, at in zip(products, columns, strict=True)]
                after = cells.next_state(site, inputs, products, before, _sigmoid, native.tanh)
                with f.when(is_own):
                    out.store(row * size + unit, after[0] if running is None else where(running, after[0], 0))
                for part, value in enumerate(after):
                    kept[n * parts + part] = value if running is None else where(running, value, before[part])
        for n, value in enumerate(kept):
            unit, is_own = units[n // parts]
            with f.when(is_own):
                final.store(start + n % parts * size + unit, value)

    turns = (ceil_div(fours, f.threads) + 1) * (size // _UNROLLED + 2) + 1  # each loop counts once more, at its end
    steps = TripCount(turns * (length + 1)) if isinstance(length, int) else TripCount(turns, "length", turns)
    config = f"{f.threads} threads for each sequence"
    launch = f.finish("recurrence", config, lambda n: n["batch"] * site.directions, steps, results=2)
    return replace(launch, layouts={"weight": PANELS})


def _multiply(f: Shader, site: Recurrence, weight: Memory, hidden: Memory, sums: Memory, first: Value, count: int) -> None:
    """The products of the hidden state with `count` fours of the weights' rows, from the `first` four on."""
    per_panel, whole = PANELS.panel // 4, site.hidden - site.hidden % _UNROLLED
    last = round_up(site.directions * len(site.gates) * site.hidden, PANELS.panel) // 4 - 1
    for number in f.range(f.thread, count, f.threads):
        four, total = at_most(first + number, last), [f.splat(0)]
        top = four // per_panel * (site.hidden * per_panel) + four % per_panel
        for start in f.range(0, whole, _UNROLLED, total):
            for column in (start + n for n in range(_UNROLLED)):
                total[0] += weight.load(top + column * per_panel) * hidden.load(column)
        for rest in range(whole, site.hidden):
            total[0] += weight.load(top + rest * per_panel) * hidden.load(rest)
        for lane, part in enumerate(f.parts(total[0])):
            sums.store(4 * number + lane, part)


def _sigmoid(x: Value) -> Value:
    return native.times_sigmoid(1.0, x)
