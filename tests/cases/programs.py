"""Random programs of ordinary PyTorch code. A program's number and a limit on its lines decide all of it.

A program grows by a line at a time. It keeps a line only if PyTorch runs it in every call, and comes close to its own
result in f64. So a compiled program that is far from that result is wrong, and not merely rounded another way.
"""

import math
import random
from dataclasses import dataclass, field
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan

from anychip.core.records import replace
from cases import program_steps

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
CALLS, LINES = 3, 4
DECIDING = 600  # every other run of so many programs has branches, loops and selections
_KINDS = {"VIEWS": 4, "MOVES": 3, "ARITHMETIC": 3, "REDUCTIONS": 2, "LAYERS": 3, "WRITES": 5}  # and how often
_MAX_ELEMENTS, _LARGEST = 100_000, 1e4


def _own(x):
    return x.clone(memory_format=torch.contiguous_format)


# Outside an export these are plain Python, since PyTorch would compile each body.
def _cond(condition, first, second, operands):
    if torch.compiler.is_compiling():
        return torch.cond(condition, lambda *x: _own(first(*x)), lambda *x: _own(second(*x)), operands)
    return _own((first if condition else second)(*operands))


def _repeat(count, step, x, *others):
    if torch.compiler.is_compiling():
        return torch.while_loop(
            lambda i, _: i < count, lambda i, x: (i + 1, _own(step(i, x, *others))), (count * 0, x)
        )[1]
    for i in torch.arange(count):
        x = _own(step(i, x, *others))
    return x


def _scan(step, state, rows):
    if torch.compiler.is_compiling():
        return scan(step, state, rows)
    outputs = []
    for row in rows:
        state, output = step(state, row)
        outputs.append(output)
    return state, torch.stack(outputs)


@lru_cache(64)
def _defined(name, source):
    names = {"torch": torch, "F": F, "own": _own, "cond": _cond, "repeat": _repeat, "scan": _scan}
    exec(compile(source, f"{name}.py", "exec"), names)
    return names[name]


@dataclass(frozen=True, eq=False)
class Program:
    number: int
    dtype: torch.dtype
    inputs: dict[str, list[torch.Tensor]]  # a tensor for each call. The first call is the example
    state: dict[str, torch.Tensor]
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    lines: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    @property
    def name(self):
        return f"program_{self.number}"

    @property
    def source(self):
        head = f"def {self.name}({', '.join([*self.inputs, *self.state, *self.weights])}):"
        return "\n    ".join([head, *self.lines, f"return [{', '.join(self.results)}]"])

    @property
    def function(self):
        return _defined(self.name, self.source)

    @property
    def dynamic_axes(self):
        """For each input."""
        return [_varying([x.shape for x in calls]) for calls in self.inputs.values()]

    def __str__(self):
        sizes = {name: dict.fromkeys(str(list(x.shape)) for x in calls) for name, calls in self.inputs.items()}
        shapes = {name: ", then ".join(each) for name, each in sizes.items()}
        shapes |= {name: f"a buffer of {list(x.shape)}" for name, x in self.state.items()}
        shapes |= {name: f"a weight of {list(x.shape)}" for name, x in self.weights.items()}
        return "\n".join([f"# {self.dtype}", *(f"# {name}: {shape}" for name, shape in shapes.items()), self.source])

    def run(self, dtype, keep=torch.clone):
        """For each call in eager PyTorch, the results and then the inputs as the call left them."""

        def own(tensors):
            return [x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for x in tensors]

        held, calls = own([*self.state.values(), *self.weights.values()]), []
        for inputs in map(own, zip(*self.inputs.values(), strict=True)):
            calls.append([keep(x) for x in [*self.function(*inputs, *held), *inputs]])
        return calls


def _varying(shapes):
    return tuple(axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1)


def error(actual, exact):
    """The largest, relative to each element and to the typical one. Integers are right or infinitely wrong."""
    if actual.shape != exact.shape or not exact.is_floating_point():
        return 0.0 if torch.equal(actual, exact) else math.inf
    typical = float(exact.square().mean().sqrt())
    scale = exact.abs() + (typical if typical > 1e-6 else 1)  # in zeros, only the operands' size is left to go by
    return float(((actual - exact).abs() / scale).nan_to_num(math.inf, math.inf).max())


@dataclass(frozen=True)
class Variable:
    name: str
    shapes: tuple[torch.Size, ...]  # in each call
    memory: int
    writable: bool  # no two of its elements share memory
    exact: bool  # it has no rounding error, so comparisons of it have one right answer

    def sizes(self, axis):
        return [shape[axis] for shape in self.shapes]

    def fits(self, other):
        """Whether it broadcasts to `other`."""
        rank = len(self.shapes[0])
        axes = range(-rank, 0)
        return rank <= len(other.shapes[0]) and all(self.sizes(n) in (other.sizes(n), [1] * CALLS) for n in axes)


class Fields:
    """The operands of one line. An `IndexError` means that there is none of the kind that the line needs."""

    def __init__(self, program, variables, operand, choices):
        self.program, self.read = program, []
        self._variables, self._a, self._random = variables, operand, choices
        self._rank, self._chosen = len(operand.shapes[0]), {}

    def __getitem__(self, name):
        if name not in self._chosen:
            words = program_steps.WORDS.get(name)
            self._chosen[name] = self._random.choice(words) if words else getattr(self, name)()
        return self._chosen[name]

    def _pick(self, suits):
        self.read.append(self._random.choice([variable for variable in self._variables if suits(variable)]))
        return self.read[-1].name

    def a(self):
        return self._pick(lambda other: other is self._a)

    def b(self):
        return self._pick(lambda other: other.fits(self._a))

    def same(self):
        return self._pick(lambda other: other.shapes == self._a.shapes)

    def exact(self):
        return self._pick(lambda other: other.exact and other.shapes == self._a.shapes)

    def d(self):
        return self._random.choice(range(self._rank))

    def e(self):
        return self._random.choice([axis for axis in range(self._rank) if axis != self["d"]])

    def fixed(self):
        return self._random.choice([axis for axis in range(self._rank) if axis not in _varying(self._a.shapes)])

    def at(self):
        """What goes before an index into axis `d`."""
        return ":, " * self["d"]

    def groups(self):
        return self._random.choice([n for n in (1, 2, 4) if self._size("c") % n == 0])

    def window(self):
        """Slices of `a`."""
        self["d"]  # a scalar has none
        self._extents = [self._random.randint(1, min(self._a.sizes(axis))) for axis in range(self._rank)]
        return self._slices(self._a)

    def patch(self):
        """A part of some tensor, with the shape of `window`."""

        def holds(other):
            least = [min(sizes) for sizes in zip(*other.shapes, strict=True)]
            return len(least) == self._rank and all(n >= m for n, m in zip(least, self._extents, strict=True))

        return f"{self._pick(holds)}[{self._slices(self.read[-1])}]"

    def _slices(self, variable):
        starts = [self._random.randint(0, min(variable.sizes(axis)) - n) for axis, n in enumerate(self._extents)]
        return ", ".join(f"{start}:{start + n}" for start, n in zip(starts, self._extents, strict=True))

    def index(self):
        """A new input of two different places along axis `d`."""
        return self._input(lambda size: [(first := self._random.randrange(size)), self._other(size, first)])

    def _other(self, size, taken):
        return self._random.choice([place for place in range(size) if place != taken])

    def repeats(self):
        """A new input of three places, of which two are the same."""
        return self._input(lambda size: (self._random.choices(range(size), k=2) * 2)[:3])

    def _input(self, places):
        name, calls = f"i{len(self.program.inputs)}", [torch.tensor(places(n)) for n in self._a.sizes(self["d"])]
        self.program = replace(self.program, inputs=self.program.inputs | {name: calls})
        return name

    def weight(self):
        return self

    def __format__(self, axes):
        """A new weight. Its axes are numbers, `i` for the last of `a`, `c` for its second and `o` for any size."""
        shape, name = [self._size(axis) for axis in axes.split(",")], f"w{len(self.program.weights)}"
        values = _normal(shape, self.program.dtype, self._random) / math.prod(shape[1:]) ** 0.5
        self.program = replace(self.program, weights=self.program.weights | {name: values})
        return name

    def o(self):
        return self._random.choice((3, 8, 16, 33))

    def _size(self, axis):
        if axis not in "ic":
            return self["o"] if axis == "o" else int(axis)
        sizes = self._a.sizes(-1 if axis == "i" else 1)
        if len(set(sizes)) > 1 or sizes[0] > 130:
            raise IndexError
        return sizes[0]


def _normal(shape, dtype, choices):
    return torch.randn(shape, generator=torch.Generator().manual_seed(choices.getrandbits(32))).to(dtype)


def _begin(number, choices):
    dtype = choices.choices(list(TOLERANCES), (3, 1, 1))[0]
    rank = choices.choice((2, 2, 3, 3, 4))
    example = [choices.choice((1, 2, 3, 4, 5, 8, 16, 17)[rank == 2 : 10 - rank]) for _ in range(rank)]
    shapes = [list(example) for _ in range(CALLS)]
    dynamic = choices.sample(range(rank), choices.choices((0, 1, 2), (15, 4, 1))[0])
    for axis, grown in zip(dynamic, (1, 2), strict=False):
        example[axis] = shapes[0][axis] = choices.randint(5, 7)
        shapes[3 - grown][axis] = choices.randint(4, 20)
        shapes[grown][axis] = example[axis] * choices.choice((13, 100, 100))
    if not dynamic:
        axis, size = choices.randrange(rank), choices.choice((6, 33, 70, 300))
        shapes = [[*example[:axis], size, *example[axis + 1 :]]] * CALLS
    while max(map(math.prod, shapes)) > _MAX_ELEMENTS // 2:
        axis = max(set(range(rank)) - set(dynamic), key=shapes[0].__getitem__)
        shapes = [[*shape[:axis], shape[axis] // 2, *shape[axis + 1 :]] for shape in shapes]
    inputs = {name: [_normal(shape, dtype, choices) for shape in shapes] for name in "xy"[: choices.choice((1, 1, 2))]}
    state = {}
    if choices.random() < 0.3:
        shape = [choices.choice((1, 4)) if axis in dynamic else size for axis, size in enumerate(shapes[0])]
        state["state"] = _normal(shape, dtype, choices) * choices.choice((0, 1))
    return Program(number, dtype, inputs, state)


def _variables(program, names):
    """What PyTorch makes of each name, or `None` if it refuses the program or its answer is in doubt."""
    program, seen = replace(program, results=tuple(names)), []
    try:
        rounded, exact = program.run(program.dtype, lambda x: seen.append(x) or x.clone()), program.run(torch.float64)
    except (RuntimeError, IndexError, ValueError, TypeError, NotImplementedError):
        return None
    variables = []
    for position, name in enumerate(names):
        ours, theirs = ([call[position] for call in calls] for calls in (rounded, exact))
        shapes, first = tuple(x.shape for x in ours), seen[position]
        # Export takes a size of 1 for a constant.
        if first.ndim > 5 or any(shape[axis] < 2 for shape in shapes for axis in _varying(shapes)):
            return None
        if not all(0 < x.numel() <= _MAX_ELEMENTS and x.double().abs().max() < _LARGEST for x in theirs):
            return None
        worst = max(map(error, ours, theirs))
        if theirs[0].dtype == torch.float32 or worst > TOLERANCES[program.dtype] / 4:
            return None
        offsets = torch.arange(first.untyped_storage().nbytes()).as_strided(first.shape, first.stride())
        writable = len(offsets.unique()) == first.numel()
        variables.append(Variable(name, shapes, first.untyped_storage().data_ptr(), writable, worst == 0))
    return variables


def _extended(program, variables, kind, operand, choices):
    """The program with another line, its variables, and those that the line reads. `None` if the line is dropped."""
    fields, names = Fields(program, variables, operand, choices), [variable.name for variable in variables]
    try:
        line = choices.choice(getattr(program_steps, kind)).format_map(fields)
    except IndexError:
        return None
    if kind != "WRITES":
        names.append(f"t{len(program.lines)}")
        line = f"{names[-1]} = {line}"
    elif not operand.writable:
        return None
    longer = replace(fields.program, lines=(*program.lines, line))
    return (grown := _variables(longer, names)) and (longer, grown, fields.read)


def generate(number, max_lines=LINES):
    choices = random.Random(number)
    program, length = _begin(number, choices), choices.randint(max(max_lines // 2, 1), max_lines)
    variables = _variables(program, [*program.inputs, *program.state])
    given, results = list(program.inputs), dict.fromkeys(program.state)
    update = choices.randrange(length) if program.state else None  # the line that writes the state
    # Some are left straight, since a batch of programs has a launch plan only if none of them decides.
    kinds = _KINDS | {"DECISIONS": 12} if number // DECIDING % 2 else _KINDS
    while len(program.lines) < length:
        (kind,) = choices.choices(list(kinds), list(kinds.values()))
        for _ in range(4):  # or kinds with fussy lines would be rare
            (operand,) = choices.choices(variables, [6 if each.name in results else 1 for each in variables])
            if len(program.lines) == update:
                kind, operand = "WRITES", variables[len(given)]
            if found := _extended(program, variables, kind, operand, choices):
                # What a write changes is seen through the first name of that memory.
                owner = next(each for each in variables if each.memory == operand.memory)
                program, variables, read = found
                used = [each.name for each in read if each.name not in program.state and choices.random() < 0.85]
                made = owner if kind == "WRITES" else variables[-1]
                results = {name: None for name in results if name not in used} | {made.name: None}
                break
    return replace(program, results=tuple(name for name in results if name not in given))  # inputs are compared anyway
