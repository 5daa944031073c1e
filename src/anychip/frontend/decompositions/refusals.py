"""Ops that are refused whatever their arguments, since torch-mlir's forms of them are wrong or untested."""

from typing import Any, NoReturn

from anychip.frontend.decompositions.registry import Unsupported, aten, rule


@rule(aten._adaptive_avg_pool2d_backward, aten.avg_pool2d_backward, aten.max_pool2d_with_indices_backward)
@rule(aten.convolution_backward, aten.native_layer_norm_backward)
def gradient(*args: Any, **kwargs: Any) -> NoReturn:
    raise Unsupported("computes a gradient, and anychip compiles for inference.\nCompile the forward pass alone.")
