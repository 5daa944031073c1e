"""CLIP's approximation of GELU. It is an op so that a layer can take it as its activation."""

from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor


def quick_gelu(x: Tensor) -> Tensor:
    return x * (x * 1.702).sigmoid()


class QuickGelu(Operator):
    """The operator `anychip.quick_gelu`."""

    types = "T[*shape] -> T[*shape]"
    widens = True


QUICK_GELU = QuickGelu("anychip.quick_gelu", quick_gelu)
