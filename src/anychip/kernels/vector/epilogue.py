"""The epilogue of a GEMM: bias, activation, gate and residual."""

from anychip.kernels.dsl.elementary import ACTIVATIONS
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Value
from anychip.kernels.features import one_of
from anychip.kernels.sites import Convolution, Linear

EPILOGUES = ("bias", one_of("activation", ACTIVATIONS), "residual")


class Epilogue:
    """The bias, activation, gate and residual of one kernel.

    It binds the last of a kernel's buffers. The result is a matrix with a column for each output.
    """

    def __init__(self, f: Function, site: Linear | Convolution) -> None:
        self.site = site
        self.bias = f.input("bias", site.dtype) if site.bias else None
        self.residual = f.input("residual", site.dtype) if site.residual else None
        self.out = f.result("f32" if isinstance(site, Linear) and site.wide_result else site.dtype)

    def store(
        self, row: Index, column: Index, total: Value, mask: Value | None = None, partner: Value | None = None
    ) -> None:
        """Finish a sum and store it.

        `total` is a vector of any width. For a gated layer, `partner` has the sums of the second half.
        """
        site, lanes = self.site, total.type.lanes
        place, first = row * site.outputs + column, isinstance(site, Convolution) and site.residual_first
        if self.bias:
            total += self.bias.by(lanes).load(column, mask)
        if self.residual and first:
            total += self.residual.by(lanes).load(place, mask)
        if site.activation:
            total = ACTIVATIONS[site.activation](total)
        if partner is not None:
            total *= partner + self.bias.by(lanes).load(site.outputs + column, mask) if self.bias else partner
        if self.residual and not first:
            total += self.residual.by(lanes).load(place, mask)
        self.out.store(place, total, mask)

    def prefetch(self, row: Index, column: Index) -> None:
        for buffer in filter(None, (self.residual, self.out)):
            buffer.prefetch(row * self.site.outputs + column)
