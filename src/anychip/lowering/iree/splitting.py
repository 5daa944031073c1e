"""Split a function at IREE's stream level into straight lines, wherever the host reads a value or takes a branch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anychip.lowering.iree.commands import WITHOUT_EFFECT, groups, unknown

LOAD = "stream.resource.load"


class Edge(NamedTuple):
    """A way from one line to another."""

    condition: Any  # or `None`
    target: "Line"
    passed: dict[Any, Any]  # what each of a block's arguments, or a choice of resources, then is


@dataclass(eq=False)
class Line:
    """Ops that the host can queue without waiting, and the loads that it then waits for."""

    ops: list[Any] = field(default_factory=list)
    loads: list[Any] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)


def is_resource(value: Any) -> bool:
    return str(value.type).startswith("!stream.resource")


def lines_of(function: Any) -> list[Line]:
    """The first starts the function. The last has no edges, and its last op is the return."""
    starts = {block: Line() for block in function.regions[0].blocks}
    lines = [line for block in starts for line in _split(block, starts)]
    if sum(not line.edges for line in lines) != 1:
        raise unknown("a second return")
    return sorted(lines, key=lambda line: not line.edges)


def _split(block: Any, starts: dict[Any, Line]) -> list[Line]:
    lines, unknowns = [starts[block]], set[Any]()  # what depends on the loads of this line

    def follow(*ways: tuple[Any, dict[Any, Any]]) -> None:
        lines.append(Line())
        lines[-2].edges = [Edge(condition, lines[-1], passed) for condition, passed in ways]
        unknowns.clear()

    for op in (each.operation for each in block.operations):
        operands = list(op.operands)
        chooses = op.name == "arith.select" and is_resource(op.result)
        depends = bool(unknowns) and not unknowns.isdisjoint(operands)
        if unknowns and (depends if op.name == LOAD else chooses or not op.name.startswith(WITHOUT_EFFECT)):
            follow((None, {}))
        elif depends:
            unknowns.update(op.results)
        if op.name == LOAD:
            lines[-1].loads.append(op)
            unknowns.add(op.result)
        elif chooses:
            follow((operands[0], {op.result: operands[1]}), (None, {op.result: operands[2]}))
        elif op.name in ("cf.br", "cf.cond_br"):
            conditions, *given = groups(op) if op.name == "cf.cond_br" else ([], operands)
            for condition, target, values in zip([*conditions, None], op.successors, given, strict=True):
                passed = dict(zip(target.arguments, values, strict=True))
                lines[-1].edges.append(Edge(condition, starts[target], passed))
        else:
            lines[-1].ops.append(op)
    return lines
