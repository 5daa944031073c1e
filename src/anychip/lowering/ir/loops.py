"""The edits to a `prim.Loop` that a rule cannot make by creating ops. Like `rewriter`, this hides MLIR's bindings."""

from collections.abc import Sequence

from iree.compiler import ir

from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder


def with_counter(b: Builder, loop: Op, condition: Value) -> Op:
    """A loop that takes over the body of `loop`, starts if `condition` holds, and carries its counter last.

    The rule must call `end_turn` with that counter's next value, and replace `loop`.
    """
    limit, _, *carried = loop.operands
    operands = [value.raw for value in (limit, condition, *carried, b.operand(0))]
    types = [*(result.raw.type for result in loop.results), limit.raw.type]
    attributes = {name: loop.raw.attributes[name] for name in loop.raw.attributes}
    where = {"loc": loop.raw.location, "ip": ir.InsertionPoint(loop.raw)}
    new = Op(b.module, ir.Operation.create(loop.raw.name, types, operands, attributes, regions=1, **where).operation)
    body = loop.blocks[0].raw
    body.append_to(new.raw.regions[0])
    body.arguments[0].replace_all_uses_with(body.add_argument(limit.raw.type, loop.raw.location))
    for old, result in zip(loop.results, new.results, strict=False):
        b.module.types[result.raw] = old.type if old.is_tensor else None
    return new


def end_turn(loop: Op, condition: Value, carried: Sequence[Value]) -> None:
    """Make `loop` go on while `condition` holds, with `carried`."""
    old = loop.blocks[0].terminator
    Builder(old).create(old.raw.name, [condition, *carried], [])
    old.raw.erase()
