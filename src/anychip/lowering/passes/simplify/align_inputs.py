"""A large linear layer whose rows do not start on 16 bytes gets inputs of zeros, so that a GPU loads whole vectors.

The padding is fused into the kernel that makes the input, if that is a generated one, and the weight's is done at load.
"""

from anychip.core.dtypes import NUMPY
from anychip.core.shapes import product
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites

_ALIGNMENT, _MANY = 16, 256  # bytes; rows and outputs that repay a copy of the input


@rewrites("anychip.linear")
def align_inputs(op: Op, b: Builder) -> Value | None:
    x, weight, *others = op.args
    if not weight.weight or x.made_by("anychip.round") or weight.shape[0] < _MANY:
        return None
    rows, missing = product(x.shape[:-1]), -weight.shape[1] % (_ALIGNMENT // NUMPY[x.dtype].itemsize)
    if not missing or (isinstance(rows, int) and rows < _MANY):
        return None
    return b.amend(op, *(tensors.pad(b, each, [(0, missing)], 0.0) for each in (x, weight)), *others)
