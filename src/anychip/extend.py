"""What a pass or an operator from outside the package is written with. See docs/extending.md."""

from anychip.kernels.gpu.custom import Configuration, Operator
from anychip.lowering import tensors
from anychip.lowering.ir import Op, Value
from anychip.lowering.matching import sole_producer, uniform
from anychip.lowering.rewriter import Builder, Pass, rewrites
from anychip.lowering.shapes import TensorType, product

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
