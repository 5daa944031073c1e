"""The tensors between the heavy ops, as a graph of a few kinds of node. A node has no memory until it is `stored`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from anychip.core.dtypes import NUMPY
from anychip.core.shapes import Dim, Shape, TensorType, product
from anychip.kernels.loops.indices import Index
from anychip.kernels.loops.nest import WORK, Combiner, Expr

UNROLLED = 8  # terms, at most, of a reduction that is written out


@dataclass(eq=False)
class Buffer:
    """A dense tensor. `value` is the IR's, once that exists."""

    kind: TensorType
    value: Any = None

    @property
    def element_bytes(self) -> int:
        return NUMPY[self.kind.dtype].itemsize


@dataclass(frozen=True)
class Storage:
    """Where a node's elements are. `order` has its axes, from the outermost in memory."""

    buffer: Buffer
    order: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Node:
    """A tensor. The fields that a kind adds describe it fully, so that equal nodes can be one."""

    shape: Shape
    dtype: str
    operands: tuple["Node", ...]
    users: list["Node"] = field(default_factory=list, init=False)
    stored: Storage | None = field(default=None, init=False)
    number: int = field(default=0, init=False)  # its operands have lower ones

    @property
    def count(self) -> Dim:
        return product(self.shape)

    @property
    def work(self) -> int:
        """Its own instructions for one element, roughly."""
        return 0


@dataclass(eq=False, repr=False)
class Source(Node):
    """A tensor that something else makes."""

    value: Any


@dataclass(eq=False, repr=False)
class Fill(Node):
    """One number everywhere, which may depend on sizes."""

    value: Expr


@dataclass(eq=False, repr=False)
class Iota(Node):
    """Each element's place along an axis."""

    axis: int


@dataclass(eq=False, repr=False)
class Pointwise(Node):
    """An op of `nest.Apply`. The operands broadcast."""

    op: str

    @property
    def work(self) -> int:
        return WORK.get(self.op, 1) if self.op != "widen" else 0


@dataclass(frozen=True)
class Slide:
    """The index `start + step * i // repeats`, where `i` runs along `axis` of the reader, or is zero."""

    axis: int | None
    start: Index = field(default_factory=Index)
    step: int = 1
    repeats: Dim = 1


@dataclass(eq=False, repr=False)
class Reindex(Node):
    """A view or a gather of the first operand.

    Each of that one's axes has a `Slide`, or else the position among the operands of its indices, which broadcast.
    """

    axes: tuple[Slide | int, ...]

    @property
    def work(self) -> int:
        return 2 * (len(self.operands) - 1)


@dataclass(eq=False, repr=False)
class Reshape(Node):
    """The same elements in row-major order."""


@dataclass(eq=False, repr=False)
class Join(Node):
    """Along `axis`, each operand reaches up to its end, and the last has the rest. It is read from its shift on."""

    axis: int
    ends: tuple[Index, ...]
    shifts: tuple[Index, ...]

    @property
    def work(self) -> int:
        return len(self.ends)


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """A reduction that keeps its axes. With a `chunk`, the first of them has a result for each run of that length."""

    combiner: Combiner
    axes: tuple[int, ...]
    chunk: int = 0
    settled: bool = False  # it is not to be split
    of_parts: bool = False  # it combines partial results
    replacement: Node | None = field(default=None, init=False)

    @property
    def extents(self) -> list[Dim]:
        first, *others = (self.operands[0].shape[axis] for axis in self.axes)
        return [self.chunk or first, *others]

    @property
    def is_unrolled(self) -> bool:
        terms = product(self.extents)
        return not (self.chunk or self.of_parts) and isinstance(terms, int) and terms <= UNROLLED

    @property
    def work(self) -> int:
        return 0 if self.replacement else UNROLLED


_N = TypeVar("_N", bound=Node)


class Graph:
    """The nodes of one block."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Any] = {}

    def add(self, node: _N) -> _N:
        """The node, or an equal one that is already here."""
        key = type(node), *(getattr(node, each.name) for each in fields(node) if each.init)
        if key not in self._known:
            self._known[key], node.number = node, len(self._known)
            for operand in dict.fromkeys(node.operands):
                operand.users.append(node)
        found: _N = self._known[key]
        return found


def is_view(node: Node) -> bool:
    return isinstance(node, Reshape) or (isinstance(node, Reindex) and len(node.operands) == 1)


def inputs_of(node: Node) -> tuple[Node, ...]:
    return (node.replacement,) if isinstance(node, Reduce) and node.replacement else node.operands


def is_reduction(node: Node) -> bool:
    return isinstance(node, Reduce) and not node.replacement and not node.is_unrolled


@dataclass
class Cone:
    """What computing a node would take: the nodes above the stored ones."""

    work: int = 0
    gathers: bool = False
    leaves: list[Node] = field(default_factory=list)
    reductions: list[Node] = field(default_factory=list)

    @staticmethod
    def of(top: Node) -> "Cone":
        cone = Cone()
        for node in reachable(top, lambda each: () if each.stored else inputs_of(each)):
            cone.work += 0 if node.stored else node.work
            cone.gathers |= isinstance(node, Reindex) and not (node.stored or is_view(node))
            cone.leaves += [node] if node.stored else []
            cone.reductions += [node] if is_reduction(node) and not node.stored else []
        return cone


def reachable(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    seen, pending = {start}, [start]
    while pending:
        yield (node := pending.pop())
        for other in neighbours(node):
            if other not in seen:
                seen.add(other)
                pending.append(other)
