"""What a pass or an operator from outside the package is written with. See docs/extending.md."""

from anychip.core.shapes import TensorType, product
from anychip.kernels.triton.custom import Configuration, Operator
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import sole_producer, uniform
from anychip.lowering.ir.rewriter import Builder, Pass, rewrites

__all__ = [
    "Builder",
    "Configuration",
    "Op",
    "Operator",
    "Pass",
    "TensorType",
    "Value",
    "product",
    "rewrites",
    "sole_producer",
    "tensors",
    "uniform",
]
