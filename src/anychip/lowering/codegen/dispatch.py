"""One dispatch as plain loops: a thread for each element of the result, or a workgroup for each row that is reduced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anychip.core.target import Loops
from anychip.lowering.codegen.code import Code, Scalar, Scope, Size, Unsupported
from anychip.lowering.codegen.elements import LOAD, ORDINAL, STORE, Elements
from anychip.lowering.codegen.reductions import Reductions, thread_id
from anychip.lowering.codegen.register_blocking import block, blocked_axes


@dataclass(frozen=True)
class _Group:
    """Results of one shape."""

    stores: Sequence[Any]
    row_axes: list[int] | None  # those that pick a workgroup's row. `None` if no reduction is worth sharing.
    blocked: list[int]  # the axes along which a thread has several results


class Dispatch:
    """The generator of one dispatch's loops."""

    def __init__(self, function: Any, style: Loops):
        self._read(function, style)
        by_shape: dict[tuple[Size, ...], list[Any]] = {}
        elements, _ = self._start(Code())
        for store in (op for op in self._ops if op.name == STORE):
            by_shape.setdefault(tuple(elements.slice(store, store.operands[0]).shape), []).append(store)
        in_place = any(op.name == LOAD and "readwrite" in str(op.operands[0].type) for op in self._ops)
        if not by_shape or (in_place and len(by_shape) > 1):
            raise Unsupported("results of several shapes, written in place")
        self._groups = [self._group(stores) for stores in by_shape.values()]

    def _read(self, function: Any, style: Loops) -> None:
        self._name, self._style = function.attributes["sym_name"].value, style
        self._ops = [op.operation for op in function.regions[0].blocks[0].operations]

    def _start(self, code: Code, workload: Mapping[Any, Scalar] | None = None) -> tuple[Elements, Reductions]:
        reductions = Reductions(code, self._style.threads)
        reductions.elements = Elements(code, reductions, workload)
        return reductions.elements, reductions

    def _group(self, stores: Sequence[Any]) -> _Group:
        """How to share out the work is found by a trial."""
        elements, reductions = self._start(Code())
        scope = Scope(1, uniform=False)
        rank = stores[0].operands[0].type.rank
        for store in stores:
            elements.element(
                store.operands[0], [Scalar(f"%i{axis}", "index", scope, frozenset({axis})) for axis in range(rank)]
            )
        if reductions.row_axes is not None:
            return _Group(stores, sorted(reductions.row_axes), [])
        return _Group(stores, None, blocked_axes(reductions, stores[0].operands[0]) if self._style.block > 1 else [])

    def function(self, code: Code) -> str:
        attributes = f"attributes {{translation_info = {self._style.translation}}}" if self._style.translation else ""
        self._write_all(*self._start(code))
        return "\n".join([f'func.func @"{self._name}"() {attributes} {{', *code.top.lines, "return }"])

    def count(self) -> str:
        """The host's code for the number of workgroups, from the workload %w0, %w1, ..."""
        code, given = Code(), {}
        for op in (op for op in self._ops if op.name == ORDINAL):
            given[op.result] = given[op.operands[0]] = Scalar(f"%w{op.attributes['ordinal'].value}", "index", code.top)
        wanted = self._workgroups(self._start(code, given)[0])
        # With no work, all three axes are 0, and IREE then skips the dispatch.
        count, one = (code.op("arith.minui", "index", wanted, maximum) for maximum in (self._style.max_workgroups, 1))
        return "\n".join([*code.top.lines, f"hal.return {count.name}, {one.name}, {one.name} : index, index, index"])

    def _workgroups(self, elements: Elements) -> Size:
        code, count = elements.code, elements.code.index(0)
        for group in self._groups:
            shape = self._shared_out(code, group, elements.sizes(group.stores[0], group.stores[0].operands[0]))
            if group.row_axes is None:
                wanted = code.divide_up(code.multiply(*shape), self._style.batch)
            else:
                wanted = code.multiply(*(shape[axis] for axis in group.row_axes))
            count = code.op("arith.maxui", "index", count, wanted)
        return count

    def _shared_out(self, code: Code, group: _Group, shape: Sequence[Size]) -> list[Size]:
        return [code.divide_up(n, self._style.block) if axis in group.blocked else n for axis, n in enumerate(shape)]

    @staticmethod
    def _workgroup(code: Code) -> list[Scalar]:
        """This one's number, and how many there are."""
        return [code.emit(f"hal.interface.workgroup.{what}[0] : index", ["index"], [])[0] for what in ("id", "count")]

    def _write_all(self, elements: Elements, reductions: Reductions) -> None:
        for group in self._groups:
            self._write(elements, reductions, group)

    def _write(self, elements: Elements, reductions: Reductions, results: _Group) -> None:
        code, threads, batch = elements.code, self._style.threads, self._style.batch
        stores, row_axes = results.stores, results.row_axes
        whole = elements.slice(stores[0], stores[0].operands[0]).shape
        shape = self._shared_out(code, results, whole)
        group, groups = self._workgroup(code)
        thread = thread_id(code) if threads > 1 else 0
        rows, columns = row_axes or [], [axis for axis in range(len(shape)) if axis not in (row_axes or [])]
        row_count, column_count = (code.multiply(*(shape[axis] for axis in axes)) for axes in (rows, columns))

        def place(counter: Scalar, axes: Sequence[int]) -> dict[int, Size]:
            return dict(zip(axes, code.split(counter, [shape[axis] for axis in axes]), strict=True))

        def store_all(counter: Scalar, row: Mapping[int, Size]) -> list[Scalar]:
            at = {**row, **place(counter, [axis for axis in range(len(shape)) if axis not in row])}
            spacings = {axis: shape[axis] for axis in results.blocked}
            places = block(code, [at[axis] for axis in range(len(shape))], whole, spacings, self._style.block)
            if spacings:
                needs = [
                    need for indices in places if (need := reductions.first_needed(stores[0].operands[0], indices))
                ]
                reductions.side_by_side(needs[0][0], counter.scope, [loops for _, loops in needs])
            values = [(store, at, elements.element(store.operands[0], at)) for at in places for store in stores]
            for store, indices, value in values:  # only now, since a result may replace an operand
                position = elements.slice(store, store.operands[0]).locate(code, indices)
                elements.buffer(store).store(counter.scope, value, position)
            return []

        def each_row(counter: Scalar, _: list[Scalar]) -> list[Scalar]:
            row = place(counter, rows)
            return code.loop(
                counter.scope, (thread, column_count, threads), [], lambda column, _: store_all(column, row)
            )

        def each_batch(first: Scalar, _: list[Scalar]) -> list[Scalar]:
            """Line by line, so that the inner loop has neither a division nor anything that a line has in common."""
            end, width = code.op("arith.minui", "index", code.add(first, batch), column_count), shape[-1]

            def each_line(line: Scalar, _: list[Scalar]) -> list[Scalar]:
                start, at = code.multiply(line, width), place(line, columns[:-1])
                low, high = (code.op("arith.subi", "index", bound, start) for bound in (first, end))
                bounds = code.op("arith.maxsi", "index", low, 0), code.op("arith.minsi", "index", high, width), 1
                return code.loop(line.scope, bounds, [], lambda column, _: store_all(column, at))

            lines = code.op("arith.divui", "index", first, width), code.op("arith.ceildivui", "index", end, width), 1
            return code.loop(first.scope, lines, [], each_line)

        maximum = self._style.max_workgroups
        first, step = code.multiply(group, batch), code.multiply(groups, batch)
        if row_axes is not None:
            code.loop(code.top, (group, row_count, groups), [], each_row, uniform=True, stride=maximum)
        elif threads > 1 or not shape:
            bounds = code.add(first, thread), column_count, step
            code.loop(code.top, bounds, [], lambda column, _: store_all(column, {}), stride=maximum * batch)
        else:
            code.loop(code.top, (first, column_count, step), [], each_batch)
