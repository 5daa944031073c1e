"""A launch waits in the IR as one op, until it is known what else its kernel will do."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from anychip.core.shapes import Dim, Product, TensorType, parts
from anychip.kernels.launch import Launch
from anychip.kernels.loops.inlining import Inlined
from anychip.kernels.loops.nest import LoopNest
from anychip.kernels.sites import Site
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder

PLACEHOLDER = "anychip.launch"
Kernels = Sequence[tuple[Site, Launch]]  # for each band of a site


@dataclass(frozen=True)
class Heavy:
    """A heavy op's kernels, and the function that launches them, or others in their place."""

    kernels: Kernels
    sizes: Mapping[str, Dim]
    launch: Callable[[Builder, Kernels, Mapping[str, Value], Sequence[TensorType]], list[Value]]
    inlined: tuple[Inlined, ...] = ()


@dataclass(frozen=True)
class Waiting:
    """A placeholder's work. Its operands are its buffers, and then the dynamic sizes that it needs."""

    work: Heavy | LoopNest
    buffers: Mapping[str, Value]
    sizes: Mapping[str, Value]


class Placeholders:
    """Those of one module."""

    def __init__(self) -> None:
        self._made: list[tuple[Heavy | LoopNest, list[str], list[str]]] = []

    def make(
        self, b: Builder, work: Heavy | LoopNest, buffers: Mapping[str, Value], types: Sequence[TensorType],
        dims: Iterable[Dim],
    ) -> list[Value]:  # fmt: skip
        """Its results. `dims` are the sizes that it needs besides those of its tensors."""
        shapes = [*(x.shape for x in buffers.values()), *(kind.shape for kind in types), dims]
        names = list(dict.fromkeys(name for shape in shapes for dim in shape for name in parts(dim)[1]))
        operands = [*buffers.values(), *(b.operand(Product(1, (name,))) for name in names)]
        self._made.append((work, list(buffers), names))
        return b.create("torch.operator", operands, types, name=PLACEHOLDER, number=len(self._made) - 1)

    def read(self, op: Op) -> Waiting:
        (work, buffers, sizes), operands = self._made[op.attribute("number")], iter(op.operands)
        return Waiting(work, *({name: next(operands) for name in names} for names in (buffers, sizes)))
