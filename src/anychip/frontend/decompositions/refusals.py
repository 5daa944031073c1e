"""Ops that are refused whatever their arguments, since torch-mlir's forms of them are wrong or untested."""

from typing import Any, NoReturn

from anychip.frontend.decompositions.registry import Unsupported, aten, rule

DEPENDS_ON_VALUES = (
    "gives a result whose shape depends on a tensor's values.\n"
    "Keep the shape fixed and mask the result with torch.where, or do this step outside the model."
)


@rule(aten.nonzero.default, aten.masked_select.default, aten.bincount.default)
@rule(aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default)
def shaped_by_values(*args: Any, **kwargs: Any) -> NoReturn:
    raise Unsupported(DEPENDS_ON_VALUES)


@rule(aten._adaptive_avg_pool2d_backward, aten.avg_pool2d_backward, aten.max_pool2d_with_indices_backward)
@rule(aten.convolution_backward, aten.native_layer_norm_backward)
def gradient(*args: Any, **kwargs: Any) -> NoReturn:
    raise Unsupported("computes a gradient, and anychip compiles for inference.\nCompile the forward pass alone.")
