"""The weights of a recurrent layer's directions become one matrix, which can then be packed and quantized.

PyTorch has a tensor for each direction, and ONNX has an axis for them.
"""

from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.passes.fuse.join_projections import concatenated
from anychip.ops.recurrence import RECURRENCE


@rewrites("aten.cat", "aten.view")
def join_recurrent_weights(op: Op, b: Builder) -> Value | None:
    parts = op.args[0] if op.name == "aten.cat" else op.operands[:1]
    if not isinstance(parts, list) or not all(part.weight and part.dtype == op.result.dtype for part in parts):
        return None
    if op.result.rank > 2 or not all(map(_is_recurrent, op.result.users)):
        return None
    derivations = [b.module.weights[str(part.weight)] for part in parts]
    if len({b.module.kinds.get(each.source_names()[0]) for each in derivations}) > 1:
        return None
    if op.name == "aten.cat":
        return concatenated(b, parts) if op.args[1] == 0 else None
    shape = [size for size in op.result.shape if isinstance(size, int)]
    return b.weight(f"{parts[0].weight}.rows", derivations[0].reshaped(*shape))


def _is_recurrent(op: Op) -> bool:
    """Whether it is a recurrence, or the projection of the inputs of one."""
    users = op.result.users if op.name == "anychip.linear" else [op]
    return all(user.name == RECURRENCE.name for user in users)
