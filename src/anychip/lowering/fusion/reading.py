"""Read a block's ops as nodes, and find the tensors that the remaining ops demand."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from anychip.core.shapes import Dim, TensorType, product
from anychip.lowering.fusion.algebra import Algebra, NotFusable
from anychip.lowering.fusion.aten import RULES
from anychip.lowering.fusion.nodes import Buffer, Fill, Node, Source, Storage, is_view
from anychip.lowering.fusion.sizes import Sizes
from anychip.lowering.ir.graph import Block, Op, Value
from anychip.lowering.ir.strides import VIEWS

_DTYPES = frozenset({"bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32"})
_LIST, _SIZE, _LITERAL = "prim.ListConstruct", "aten.size.int", "vtensor.literal"
_WRITES = ("aten.slice_scatter", "aten.select_scatter", "aten.index_put")
_GROWTH = 1 << 18  # elements. IREE computes a constant once, at load, unless it is this much larger than its sources.
_TRIVIAL = 3  # ops behind a constant that is made of no weight and is not worth a table


@dataclass(frozen=True)
class Demand:
    """An operand that an op needs in memory. `before` is that op, or the branch or the loop that holds it."""

    node: Node
    user: Op
    position: int
    before: Op


@dataclass(frozen=True)
class _Fixed:
    """A tensor that no input decides."""

    sources: int  # elements of the weights behind it
    steps: int  # ops that are no views


class Reader:
    """The nodes and the demands of one block."""

    def __init__(self, block: Block, sizes: Sizes):
        self.algebra, self.sizes = Algebra(), sizes
        self.nodes: dict[Value, Node] = {}
        self.inner: list[tuple[Block, Sizes]] = []
        self._fixed: dict[Value, _Fixed] = {}
        for argument in block.arguments:
            sizes.learn(argument)
        self._ops = ops = list(block.ops())
        for op in ops:
            self.inner += [(each, Sizes(block.module, sizes)) for each in (op.blocks if op.has_blocks else ())]
            self._read(op)
        self.demands = [demand for op in ops for demand in self._demands(op)]

    def size_reads(self) -> Iterator[tuple[Op, int, Dim]]:
        """Each operand that is the size of a fused tensor, which would keep that tensor's old ops alive."""
        for op in self._ops:
            if op.name == _SIZE and (x := op.operands[0]) in self.nodes:
                for user in dict.fromkeys(op.result.uses):
                    places = (position for position, operand in enumerate(user.operands) if operand == op.result)
                    yield from ((user, position, x.shape[op.args[1]]) for position in list(places))

    def _read(self, op: Op) -> None:
        results = op.results
        for result in results:
            self.sizes.learn(result)
        if len(results) != 1 or not results[0].is_tensor:
            return
        self._note_if_fixed(op)
        try:
            kind = self._checked(results[0].type)
            if op.name == _LITERAL and (number := op.literal()) is not None:
                self.nodes[op.result] = self.algebra.number(number, kind.dtype, kind.shape)
            elif (rule := RULES.get(op.name)) and not self._is_better_in_place(op):
                node = rule(self.algebra, kind, *map(self._argument, op.args))
                assert (node.dtype, len(node.shape)) == (kind.dtype, len(kind.shape)), op.name
                self.nodes[op.result] = node
        except NotFusable:
            return

    def _checked(self, kind: TensorType) -> TensorType:
        if kind.dtype not in _DTYPES or 0 in kind.shape or not self.sizes.knows(*kind.shape):
            raise NotFusable
        return kind

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, list):
            return [self._argument(item) for item in arg]
        if not isinstance(arg, Value):
            return arg
        if not arg.is_tensor:
            try:
                return self.sizes.as_index(arg)
            except NotFusable:
                return _Opaque()
        if arg in self.nodes and not self._is_computed_at_load(arg):
            return self.nodes[arg]
        kind = self._checked(arg.type)
        source = self.algebra.graph.add(Source(kind.shape, kind.dtype, (), arg))
        source.stored = source.stored or Storage(Buffer(kind, arg), tuple(range(len(kind.shape))))
        return source

    def _note_if_fixed(self, op: Op) -> None:
        if not op.result.type.is_static:
            return
        if op.name == "anychip.weight" or (op.name == _LITERAL and op.literal() is None):
            self._fixed[op.result] = _Fixed(_elements(op.result), 0)
        elif op.name.startswith(("aten.", _LITERAL)):
            given = [x for arg in op.args for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, Value)]
            if all(x in self._fixed for x in given):
                known, computes = [self._fixed[x] for x in given], bool(given) and op.name not in VIEWS
                steps = max((each.steps for each in known), default=0) + computes
                self._fixed[op.result] = _Fixed(max((each.sources for each in known), default=0), steps)

    def _is_computed_at_load(self, value: Value, demanded: bool = False) -> bool:
        """Whether its ops should stay for IREE, which runs them once. A kernel reads through views by itself."""
        if (fixed := self._fixed.get(value)) is None or _elements(value) > len(_parts(value)) * fixed.sources + _GROWTH:
            return False
        is_viewed = bool(value.made_by(*VIEWS))
        return demanded or (not is_viewed and fixed.steps > (0 if fixed.sources else _TRIVIAL))

    def _is_better_in_place(self, op: Op) -> bool:
        """Whether it writes a small part of a tensor, or writes into state, which IREE does without a copy."""
        if op.name not in _WRITES:
            return False
        whole, part = op.operands[:2]
        while maker := whole.made_by(*_WRITES, *VIEWS):
            whole = maker.operands[0]
        sizes = [self.sizes.estimate(product(self._checked(x.type).shape)) for x in (part, op.result)]
        return whole.op is None or 8 * sizes[0] < sizes[1]

    def _demands(self, op: Op) -> Iterator[Demand]:
        if not self._remains(op):
            return
        for user in [op, *op.nested()] if op.has_blocks else [op]:
            for position, value in enumerate(user.operands if user.name != _SIZE else ()):
                node = self.nodes.get(value)
                if user.name.startswith("aten.") and value in self._fixed:  # IREE may unpack a weight as it multiplies
                    continue
                if node and not self._is_computed_at_load(value, demanded=True) and not _is_uniform(node):
                    yield Demand(node, user, position, op)

    def _remains(self, op: Op) -> bool:
        if op.name == _LIST:
            return any(user.block != op.block or self._remains(user) for user in op.result.uses)
        results = op.results
        return not results or not (results[0] in self.nodes or results[0] in self._fixed)


class _Opaque:
    """A number that only the running program knows. A rule that does anything with it gives up."""

    def _refuse(self, *_: object, **__: object) -> Any:
        raise NotFusable

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __array__ = _refuse


def _elements(value: Value) -> int:
    return math.prod(size for size in value.shape if isinstance(size, int))


def _parts(value: Value) -> list[Any]:
    return op.args[0] if (op := value.made_by("aten.cat")) else [value]


def _is_uniform(node: Node) -> bool:
    """Whether it is one number throughout, with which IREE fills memory by itself."""
    while is_view(node):
        node = node.operands[0]
    return isinstance(node, Fill)
