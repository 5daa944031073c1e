"""The sites of a LoRA term. `core.lora` describes the pool and the lists, and `sites` the rules for all sites."""

from typing import Any

from msgspec import field

from anychip.core import lora
from anychip.core.sizes import ceil_div, round_up
from anychip.kernels.sites import Activation, Site

_DEPTH, _MAX_SPLITS = 512, 16


class LoraShape:
    """What both sites know of a layer's term. Sizes: `tokens`, `tiles`, and the pool's `ranks`.

    The stages meet in `hidden` [tokens, parts, splits, pitch], in f32. Each split is the sum over `depth` inputs. Past
    the rank of a token's adapter it may hold anything, but Triton's kernels have zeros up to a multiple of 16.
    """

    __slots__ = ()
    inputs: int
    widths: tuple[int, ...]  # the sums of each part
    max_rank: int

    @property
    def depth(self) -> int:
        return round_up(ceil_div(self.inputs, _MAX_SPLITS), _DEPTH)

    @property
    def splits(self) -> int:
        return ceil_div(self.inputs, self.depth)

    @property
    def pitch(self) -> int:
        return round_up(self.max_rank, 16)

    @property
    def pool_width(self) -> int:
        return lora.pool_width(self.inputs, self.widths)


class LoraShrink(Site, LoraShape, frozen=True, tag="LoraShrink"):
    """`x @ A.T`, for each part and each token of a tile.

    Buffers: `x` [tokens, inputs], `pool`, `tile_list`, and the result, which is `hidden`.
    """

    inputs: int = field(name="inputs")
    widths: tuple[int, ...] = field(name="widths")
    max_rank: int = field(name="max_rank")
    beside: bool = field(name="beside", default=False)  # the buffer `after` was made from this very `x`


class LoraExpand(Site, LoraShape, frozen=True, tag="LoraExpand"):
    """`activation(sums + hidden @ B.T)`.

    Buffers: `hidden`, `pool`, `tile_list` and the result. Without an activation, the result is the sums
    [tokens, sum of the widths], changed in place. With one, there are also `sums` and `rank_list`, and the tokens that
    get no term are taken too.
    """

    inputs: int = field(name="inputs")
    widths: tuple[int, ...] = field(name="widths")
    max_rank: int = field(name="max_rank")
    activation: Activation | None = field(name="activation", default=None)
    # As for `Linear`. Each half of the sums is a part, or both are one.
    gated: bool = field(name="gated", default=False)
    wide_result: bool = field(name="wide_result", default=False)  # it and the sums are f32

    @property
    def result_dtype(self) -> str:
        return "f32" if self.wide_result else self.dtype

    @property
    def outputs(self) -> int:
        return sum(self.widths) // (1 + self.gated)

    @property
    def pieces(self) -> tuple[int, ...]:
        """The runs of outputs that each have one part, or one for each half."""
        return (self.outputs,) if self.gated else self.widths

    def across(self, columns: int) -> int:
        """The blocks of so many columns that cover the pieces."""
        return sum(ceil_div(width, columns) for width in self.pieces)

    def all_tiles(self, sizes: Any) -> Any:
        """The busy tiles. With an activation, tiles of all the tokens in their order follow those."""
        return busy_tiles(sizes) + (ceil_div(sizes["tokens"], lora.TILE) if self.activation else 0)


def busy_tiles(sizes: Any) -> Any:
    """The tiles of the list, or none if the step or the layer has no adapter. Nothing is then launched for those."""
    return sizes["tiles"] * (sizes["tiles"] > 1) * (sizes["ranks"] > 1)
