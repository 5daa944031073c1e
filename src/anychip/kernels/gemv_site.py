"""The site of a linear layer that has one row. `sites` has the rules for all sites."""

from msgspec import field

from anychip.kernels.sites import Activation, Site
from anychip.weights.packing import Packing


class Gemv(Site, frozen=True, tag="Gemv"):
    """A `Linear` of one row. Of its operands, other kernels write only `x` and `residual`.

    With an `epsilon`, `x` first goes through an RMS norm, whose weight is `gain`. If the packing `rounds`, it is
    then rounded as by a `Rounding`. It has no sizes.
    """

    inputs: int = field(name="inputs")
    outputs: int = field(name="outputs")
    bias: bool = field(name="bias", default=False)
    activation: Activation | None = field(name="activation", default=None)
    residual: bool = field(name="residual", default=False)
    gated: bool = field(name="gated", default=False)
    wide_result: bool = field(name="wide_result", default=False)  # it is f32
    packing: Packing | None = field(name="packing", default=None)
    multipliers: bool = field(name="multipliers", default=False)
    epsilon: float | None = field(name="epsilon", default=None)
    gain: bool = field(name="gain", default=False)
    wide_input: bool = field(name="wide_input", default=False)  # `x` is f32
    wide_gain: bool = field(name="wide_gain", default=False)
