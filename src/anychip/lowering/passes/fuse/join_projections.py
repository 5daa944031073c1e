"""Linear layers that read the same input, such as Q, K and V, become one wider layer and slices of its result.

They must be in one block: a layer in a branch may never run, and one in a loop runs at every turn.
"""

from anychip.core.program import Derivation
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites


@rewrites("anychip.linear")
def join_projections(op: Op, b: Builder) -> Value | None:
    if not _joinable(op):
        return None
    x = op.operands[0]
    readers = {user for user in x.users if user.name == op.name and user.operands[0] == x and _joinable(user)}
    group = [other for other in op.block.ops() if other in readers] if len(readers) > 1 else []
    group = [other for other in group if kind(other) == kind(op)]
    if len(group) < 2 or group[0] != op:
        return None
    group.sort(key=lambda member: member.args[2] is None)
    weight = concatenated(b, [member.operands[1] for member in group])
    biases = [member.args[2] for member in group if member.args[2] is not None]
    bias = concatenated(b, biases, weight.shape[0]) if biases else None
    joined = b.amend(op, x, weight, bias, None, result=x.type.shaped(*x.shape[:-1], weight.shape[0]))
    start, slices = 0, []
    for member in group:
        width = member.result.shape[-1]
        assert isinstance(width, int)
        slices.append(b.credit(tensors.narrow(b, joined, x.rank - 1, start, width), member))
        start += width
    for member, part in zip(group, slices, strict=True):
        if member != op:
            b.replace(member, part)
    return slices[group.index(op)]


def _joinable(op: Op) -> bool:
    return owns_weights(op) and op.args[3] is None and not op.attribute("activation")


def kind(op: Op) -> object:
    """A layer's kind. Layers of one kind can be joined: they are to be quantized alike."""
    source = op.module.weights[str(op.operands[1].weight)].source_names()[0]
    return op.module.kinds.get(source)


def owns_weights(op: Op) -> bool:
    """A weight that something else reads would be stored twice."""
    return all(value is None or (value.weight and len(value.users) == 1) for value in op.args[1:3])


def concatenated(b: Builder, values: list[Value], length: object = None) -> Value:
    """One weight of several, with zeros after them, up to `length`."""
    names = [str(value.weight) for value in values]
    derivations = tuple(b.module.weights[name] for name in names)
    shape = (sum(derivation.shape[0] for derivation in derivations), *derivations[0].shape[1:])
    derivation = Derivation("concatenate", derivations[0].dtype, shape, derivations)
    if isinstance(length, int) and length > shape[0]:
        derivation = Derivation("pad", derivation.dtype, (length,), (derivation,), {"shape": (length,)})
    return b.weight(f"{names[0]}+{len(names) - 1}", derivation)
