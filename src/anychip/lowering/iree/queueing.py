"""Take work out of a device's queue. These edit a module at IREE's stream level.

In IREE 3.14 a Vulkan submission that has to wait is woken by whichever thread sees its wait end. Two such threads
signal one semaphore without a lock, and Mesa drops a device whose semaphore goes backwards. So none of ours waits.
"""

import re
from typing import Any

from iree.compiler import ir


def allocate_at_once(module: Any) -> None:
    """Allocate on the host, and not in the queue.

    On a CPU this saves a round trip to a worker. A buffer is freed once the queue drops its reference.
    """
    for op in find(module.operation, "stream.resource.alloca", "stream.resource.dealloca"):
        with ir.InsertionPoint(op), op.location:
            *buffers, _ = op.results
            for buffer, size in zip(buffers, op.operands, strict=False):
                attributes = {name: op.attributes[name] for name in ("affinity",) if name in op.attributes}
                attributes["uninitialized"] = ir.UnitAttr.get()
                made = ir.Operation.create("stream.resource.alloc", [buffer.type], [size], attributes)
                buffer.replace_all_uses_with(made.result)
        _skip(op)


def keep_passed_buffers(module: Any) -> None:
    """Drop the frees after control flow.

    IREE 3.14 frees what a branch or a loop passes on, though that may be the caller's input.

    Such a buffer is left to its last reference instead.
    """
    for function in (op.operation for op in module.body.operations):
        if function.name != "util.func" or len(function.regions[0].blocks) < 2:
            continue
        for op in find(function, "stream.resource.dealloca"):
            if "prefer_origin" in op.attributes:  # IREE does not know where the buffer was allocated
                _skip(op)


def _skip(op: Any) -> None:
    """Erase an op in the queue. What waited for it waits for what it waited for."""
    ready = op.results[len(op.results) - 1]
    awaited = [value for value in op.operands if value.type == ready.type]
    with ir.InsertionPoint(op), op.location:
        ready.replace_all_uses_with(
            awaited[0] if awaited else ir.Operation.create("stream.timepoint.immediate", [ready.type]).result
        )
    op.erase()


def wait_on_host(module: Any, only_in_loops: bool) -> None:
    """Make the host wait for each batch of commands, unless all that follows is the end of the call.

    In a loop it would otherwise run ahead of the device, and hold the memory of every turn.
    """
    status = ir.IntegerType.get_signless(32)
    for commands in find(module.operation, "stream.cmd.execute"):
        done = commands.result
        if [use.owner.name for use in done.uses] == ["stream.timepoint.chain_external"]:
            continue
        if only_in_loops and not _repeats(commands.block):
            continue
        with ir.InsertionPoint.after(commands), commands.location:
            done.replace_all_uses_with(ir.Operation.create("stream.timepoint.immediate", [done.type]).result)
            fence = ir.Operation.create("stream.timepoint.export", [ir.Type.parse("!hal.fence")], [done])
            forever = ir.Operation.create("arith.constant", [status], [], {"value": ir.IntegerAttr.get(status, -1)})
            flags = {"flags": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 0)}
            waited = ir.Operation.create("hal.fence.await", [status], [forever.result, fence.result], flags)
            ir.Operation.create("util.status.check_ok", [], [waited.result])
    # IREE 3.14 turns a wait for nothing into a check of a constant, which it then cannot compile.
    for wait in find(module.operation, "stream.timepoint.await"):
        if _has_passed(wait.operands[-1]):
            for result, resource in zip(wait.results, wait.operands, strict=False):
                result.replace_all_uses_with(resource)
            wait.erase()


def _repeats(block: Any) -> bool:
    reached = [block]
    for each in reached:
        successors = list(each.successors)
        if block in successors:
            return True
        reached += [successor for successor in successors if successor not in reached]
    return False


def _has_passed(timepoint: Any) -> bool:
    """Whether it is made of immediate ones alone, by any way through branches and loops."""
    pending, seen = [timepoint], set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if isinstance(value, ir.BlockArgument) and (edges := edges_to(value)):
            pending += [branch.operands[position] for branch, position in edges]
        elif (name := getattr(value.owner, "name", None)) == "stream.timepoint.join":
            pending += value.owner.operands
        elif name != "stream.timepoint.immediate":
            return False
    return True


def edges_to(argument: Any) -> list[tuple[Any, int]]:
    """Each branch that passes a block's argument, with that operand's position. It is empty unless all are known."""
    found = []
    for block in dict.fromkeys(argument.owner.predecessors):
        branch = block.operations[len(block.operations) - 1].operation
        if branch.name not in ("cf.br", "cf.cond_br"):
            return []
        start = int(branch.name == "cf.cond_br")
        for successor in branch.successors:
            found += [(branch, start + argument.arg_number)] if successor == argument.owner else []
            start += len(successor.arguments)
    return found


def on_first_queue(source: str) -> str:
    """Put all work on one queue.

    The weights' uploads still wait for each other. On one queue, one thread sees those waits end.
    """
    return re.sub(r"(#hal\.device\.affinity<@\w+)>", r"\1, [0]>", source)


def find(parent: Any, *names: str) -> list[Any]:
    """The ops with these names in the host's code."""
    found = []

    def visit(op: Any) -> Any:
        if op.name in names:
            found.append(op)
        return ir.WalkResult.SKIP if op.name == "hal.executable" else ir.WalkResult.ADVANCE

    parent.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found
