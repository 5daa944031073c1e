"""Choose a product's kernel and its tiles, by how many tiles there would be."""

from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl.shader_memory import NARROW
from anychip.kernels.launch import Launch, is_long
from anychip.kernels.sites import Band
from anychip.kernels.spirv.cooperative_gemm import Tiling, cooperative_gemm
from anychip.kernels.spirv.products import Product, known
from anychip.kernels.spirv.tiled_gemm import tiled_gemm

_FEW_ROWS = 512
_ENOUGH_TILES = 128  # to keep a large card busy
# By the side of a matrix, large and small tiles. lavapipe, which has those of 8, compiles each product slowly.
_TILINGS = {16: (Tiling(8, 8, 2), Tiling(4, 4, 4)), 8: (Tiling(4, 4, 2), Tiling(2, 2, 3))}


def _cooperates(product: Product, family: Spirv) -> bool:
    return bool(family.tile) and product.dtype in NARROW and not is_long(product.depth, product.dtype)


def row_limit(product: Product, family: Spirv) -> int:
    """The count of rows above which the product takes large tiles."""
    if not _cooperates(product, family):
        return _FEW_ROWS
    side, columns = _TILINGS[family.tile][0].height * family.tile, known(product.columns, product.sizes) or 1
    others = (known(product.batch, product.sizes) or 1) * ceil_div(columns, side)
    return int(max(side * (ceil_div(_ENOUGH_TILES, others) - 1), side // 2))


def bands(limits: list[int], least: int = 1) -> list[Band]:
    """The bands between `limits`, for calls with at least so many rows. There are none if one would do."""
    limits = [limit for limit in limits if limit >= least]
    return [Band(*edges) for edges in zip([0, *limits], [*limits, None], strict=True)] if limits else []


def gemm(product: Product, family: Spirv, band: Band | None) -> Launch:
    rows = known(product.rows, product.sizes) or (band and band.max_work)
    few = bool(rows and rows <= row_limit(product, family))
    if not _cooperates(product, family):
        return tiled_gemm(product, few)
    tiling, side = _TILINGS[family.tile][few], family.tile
    if few and product.decodes:  # a taller tile decodes each weight less often
        tiling = tiling._replace(height=2 * tiling.height, down=2 * tiling.down)
    columns = known(product.columns, product.sizes) or tiling.width * side
    # Three quarters of the width leave registers for another workgroup, and were faster wherever they fit.
    widths = [6] if tiling.width == 8 and columns % (6 * side) == 0 and not product.decodes else [8, 4, 2]
    width = min((n for n in widths if n <= tiling.width), key=lambda n: ceil_div(columns, n * side) * (n + 1))
    depth = min(tiling.depth, ceil_div(product.depth or 1, side))
    return cooperative_gemm(product, family, tiling._replace(width=width, depth=depth))
