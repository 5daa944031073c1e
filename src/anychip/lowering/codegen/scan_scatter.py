"""A scan or a scatter: a thread for each independent line, which takes the steps that depend on each other in order.

IREE 3.14's own code for these gives wrong results on NVIDIA's Vulkan driver.
"""

from collections.abc import Sequence
from typing import Any

from anychip.core.target import Loops
from anychip.lowering.codegen.code import Code, Scalar, Size, Unsupported
from anychip.lowering.codegen.dispatch import Dispatch
from anychip.lowering.codegen.elements import LOAD, STORE, Elements, producer
from anychip.lowering.codegen.reductions import Reductions, thread_id
from anychip.lowering.codegen.sums import carry, is_long_scan

SCAN, SCATTER = "iree_linalg_ext.scan", "iree_linalg_ext.scatter"
_SOME_WORKGROUPS = 1024  # where the host cannot tell how many are useful


class ScanScatter(Dispatch):
    """The generator of a scan's or a scatter's loops."""

    def __init__(self, function: Any, style: Loops):
        self._read(function, style)
        self._store, *others = (op for op in self._ops if op.name == STORE)
        self._op = op = producer(self._store.operands[0])
        if (
            others
            or op.name not in (SCAN, SCATTER)
            or len(op.operands) != 3
            or op.results[0] != self._store.operands[0]
        ):
            raise Unsupported("a scan or a scatter that is fused with what follows")
        if op.name == SCAN:
            if not op.attributes["inclusive"].value:
                raise Unsupported("an exclusive scan")
            self._in_order = [op.attributes["dimension"].value]
            return
        updates, _, original = op.operands
        self._places = list(op.attributes["dimension_map"])
        self._batch = updates.type.rank - (original.type.rank - len(self._places))
        load = producer(original)
        if load.name != LOAD or load.operands[0] != self._store.operands[1]:
            raise Unsupported("a scatter that is not in place")
        self._in_order = [] if op.attributes["unique_indices"].value else list(range(self._batch))

    def _split(self, elements: Elements) -> tuple[list[Size], list[Size]]:
        """The first operand's sizes along the axes that threads share out, and along the others."""
        shape = elements.shape(self._op.operands[0])
        return [n for axis, n in enumerate(shape) if axis not in self._in_order], [shape[a] for a in self._in_order]

    def _workgroups(self, elements: Elements) -> Size:
        code = elements.code
        try:
            lines, length = (code.multiply(*sizes) for sizes in self._split(elements))
        except Unsupported:
            return _SOME_WORKGROUPS
        lines = code.multiply(lines, code.op("arith.minui", "index", length, 1))
        return code.op("arith.ceildivui", "index", lines, self._style.threads)

    def _write_all(self, elements: Elements, reductions: Reductions) -> None:
        code, threads, (apart, in_order) = elements.code, self._style.threads, self._split(elements)
        group, groups = self._workgroup(code)
        scans = self._op.name == SCAN
        initial = [code.constant(0, str(self._op.results[0].type.element_type))] if scans else []
        initial *= 2 if scans and is_long_scan(self._op) else 1

        def each_line(line: Scalar, _: list[Scalar]) -> list[Scalar]:
            def each_step(step: Scalar, carried: list[Scalar]) -> list[Scalar]:
                shared, own = iter(code.split(line, apart)), iter(code.split(step, in_order))
                at = [next(own if axis in self._in_order else shared) for axis in range(len(apart) + len(in_order))]
                return self._scan(elements, step, at, carried) if scans else self._scatter(elements, step, at)

            code.loop(line.scope, (0, code.multiply(*in_order), 1), initial, each_step)
            return []

        first = code.add(code.multiply(group, threads), thread_id(code) if threads > 1 else 0)
        bounds = first, code.multiply(*apart), code.multiply(groups, threads)
        code.loop(code.top, bounds, [], each_line, stride=_SOME_WORKGROUPS * threads)

    def _scan(self, elements: Elements, step: Scalar, at: Sequence[Size], before: list[Scalar]) -> list[Scalar]:
        """One turn of a scan. A long sum is held in a high and a low part."""
        code, value = elements.code, elements.element(self._op.operands[0], at)
        low = code.select(code.compare("eq", step, 0), value, elements.region(self._op, [before[-1], value]))
        parts = [*carry(code, before[0], low)] if len(before) == 2 else [low]
        elements.buffer(self._store).store(step.scope, parts[0], self._locate(elements, at))
        return parts

    def _scatter(self, elements: Elements, step: Scalar, at: Sequence[Size]) -> list[Scalar]:
        code, (updates, indices, _) = elements.code, self._op.operands
        batch, target = at[: self._batch], [*[0] * len(self._places), *at[self._batch :]]
        for depth, axis in enumerate(self._places):
            index = elements.element(indices, batch if indices.type.rank == self._batch else [*batch, depth])
            target[axis] = code.add(target[axis], code.op("arith.index_cast", "index", index))
        # The old value changes from step to step, so its load must not move out of the loop.
        place, buffer = [_inside(code, step, n) for n in self._locate(elements, target)], elements.buffer(self._store)
        buffer.store(step.scope, elements.region(self._op, [elements.element(updates, at), buffer.load(place)]), place)
        return []

    def _locate(self, elements: Elements, at: Sequence[Size]) -> list[Size]:
        return elements.slice(self._store, self._store.operands[0]).locate(elements.code, at)


def _inside(code: Code, step: Scalar, size: Size) -> Scalar:
    """`size`, as a value of the loop that `step` counts."""
    return code.op("arith.addi", "index", size, code.op("arith.muli", "index", step, 0))
