"""Have the host refuse the sizes that a GPU's 32-bit indices cannot hold. This is at IREE's stream level."""

from collections.abc import Collection
from typing import Any

from iree.compiler import ir

from anychip.errors import RefusalError
from anychip.kernels.launch import MAX_EXTENT, TOO_MANY_ELEMENTS
from anychip.lowering.codegen.code import Code
from anychip.lowering.codegen.elements import producer, segments
from anychip.lowering.codegen.trip_counts import on_host
from anychip.lowering.iree.queueing import find

_NARROWINGS = ("arith.index_cast", "arith.index_castui", "arith.trunci")
_UNSIGNED_AT_MOST = 7  # a predicate of `arith.cmpi`


def extent_check(code: Code, constants: int) -> str | None:
    """A function of the dispatch's constants, if an extent depends on them."""
    host = Code()
    extents = {on_host(extent, code, host): None for extent in code.extents}
    if any(isinstance(extent, int) and extent > MAX_EXTENT for extent in extents):
        raise RefusalError(f"{TOO_MANY_ELEMENTS}.\nUse smaller inputs, or leave out Vulkan and Metal.")
    fits = [host.compare("ule", extent, MAX_EXTENT) for extent in extents if not isinstance(extent, int)]
    lines = [*host.top.lines, *(f'cf.assert {each.name}, "{TOO_MANY_ELEMENTS}"' for each in fits), "util.return }"]
    return "\n".join([f"({', '.join(f'%c{n}: i32' for n in range(constants))}) {{", *lines]) if fits else None


def check_sizes(module: Any, kernels: Collection[str], narrow: bool) -> None:
    """Check the sizes that are passed to kernels, and if all indices are `narrow`, those of other dispatches too."""
    for commands in find(module.operation, "stream.cmd.execute"):
        sizes = []
        for dispatch in find(commands, "stream.cmd.dispatch"):
            workload, constants = segments(dispatch)[:2]
            if dispatch.attributes["entry_points"][0].value[0] in kernels:
                sizes += [cast.operands[0] for cast in map(producer, constants) if cast and cast.name in _NARROWINGS]
            elif narrow:
                sizes += workload
        with ir.InsertionPoint(commands), commands.location:
            for size in dict.fromkeys(sizes):
                limit = ir.Operation.create(
                    "arith.constant", [size.type], [], {"value": ir.IntegerAttr.get(size.type, MAX_EXTENT)}
                )
                predicate = {"predicate": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), _UNSIGNED_AT_MOST)}
                fits = ir.Operation.create(
                    "arith.cmpi", [ir.IntegerType.get_signless(1)], [size, limit.result], predicate
                )
                ir.Operation.create("cf.assert", [], [fits.result], {"msg": ir.StringAttr.get(TOO_MANY_ELEMENTS)})
