"""Move a generated kernel into the heavy op's that makes its input, or that reads its result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from anychip.core.records import replace
from anychip.core.shapes import Product, TensorType
from anychip.core.target import KernelFamily
from anychip.kernels.loops import inlining
from anychip.kernels.loops.inlining import Host, Inlined
from anychip.kernels.loops.nest import LoopNest
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.lowering.placeholders import PLACEHOLDER, Heavy, Placeholders, Waiting


@dataclass(frozen=True)
class Inliner:
    """The passes for one target."""

    host: Host
    family: KernelFamily
    placeholders: Placeholders

    def passes(self) -> list[Pass]:
        rules = {"inline_epilogues": self._epilogue, "inline_prologues": self._prologue}
        return [Pass(name, frozenset({PLACEHOLDER}), rule, once=True) for name, rule in rules.items()]

    def _epilogue(self, op: Op, b: Builder) -> list[Value] | None:
        """The heavy op moves down to the nest, which must therefore be the first to read its result."""
        own = self.placeholders.read(op)
        for number, x in enumerate(own.buffers.values()) if isinstance(own.work, LoopNest) else ():
            maker, others = x.made_by(PLACEHOLDER), [use for use in x.uses if use != op]
            if not maker or maker.block != op.block or not all(_precedes(op, other) for other in others):
                continue
            theirs = self.placeholders.read(maker)
            if not isinstance(heavy := theirs.work, Heavy) or heavy.inlined:
                continue
            assert isinstance(own.work, LoopNest)
            inlined = inlining.epilogue(heavy.kernels[0][0], heavy.sizes, own.work, number, keep=bool(others))
            types = [*(result.type for result in op.results), *[x.type] * bool(others)]
            if inlined and (results := self._merged(b, maker, theirs.buffers, own, inlined, types)):
                if others:
                    b.replace(maker, results.pop())
                return results
        return None

    def _prologue(self, op: Op, b: Builder) -> list[Value] | None:
        own = self.placeholders.read(op)
        for name, x in own.buffers.items() if isinstance(own.work, Heavy) else ():
            while view := x.made_by("aten.view"):
                x = view.operands[0]
            if not (maker := x.made_by(PLACEHOLDER)) or maker.block != op.block:
                continue
            theirs, readers = self.placeholders.read(maker), list(_readers(x))
            if not isinstance(theirs.work, LoopNest) or any(reader.name != PLACEHOLDER for reader in readers):
                continue
            heavy = own.work
            assert isinstance(heavy, Heavy)
            inlined = inlining.prologue(heavy.kernels[0][0], heavy.sizes, theirs.work, name, shared=len(readers) > 1)
            kept = {other: value for other, value in own.buffers.items() if other != name}
            if inlined and (results := self._merged(b, op, kept, theirs, inlined, [y.type for y in op.results])):
                return results
        return None

    def _merged(
        self, b: Builder, op: Op, buffers: Mapping[str, Value], nest: Waiting, inlined: Inlined,
        types: Sequence[TensorType],
    ) -> list[Value] | None:  # fmt: skip
        """The results of a placeholder for both the heavy `op` and the nest."""
        own = self.placeholders.read(op)
        assert isinstance(own.work, Heavy)
        heavy = replace(own.work, inlined=(*own.work.inlined, inlined))
        if not all(self.host.gains(site, launch, heavy.inlined, self.family) for site, launch in heavy.kernels):
            return None
        b.learn_sizes(sizes := {**own.sizes, **nest.sizes})
        buffers = {**buffers, **{name: nest.buffers[f"in{n}"] for name, n in inlined.inputs.items()}}
        results = self.placeholders.make(b, heavy, buffers, types, (Product(1, (name,)) for name in sizes))
        return [b.credit(result, op) for result in results]


def _precedes(op: Op, other: Op) -> bool:
    return other.block == op.block and bool(op.raw.is_before_in_block(other.raw))


def _readers(x: Value) -> Iterator[Op]:
    for use in x.uses:
        yield from _readers(use.result) if use.name == "aten.view" else [use]
