"""Products of batches of matrices, which are read through strides."""

import math
from collections.abc import Callable

from anychip.core.target import Spirv
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Value
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.registry import register
from anychip.kernels.sites import Batched
from anychip.kernels.spirv.gemm import gemm
from anychip.kernels.spirv.products import Finish, Product, Side, dense, turned
from anychip.kernels.spirv.strides import alignment, row_start, strided

_MIN_SIDE = 16  # a tile of a thinner product would be mostly empty


@register(Batched, "spirv", supports=[FLOATS, "transposed"])
def batched(site: Batched, family: Spirv) -> Launch | Declined:
    if any((site.sizes[name].value or _MIN_SIDE) < _MIN_SIDE for name in ("rows", "columns", "depth")):
        return Declined("the matrices are too small")

    def bind(f: Shader, width: int) -> tuple[Side, Side, Finish]:
        heads, rows, columns, depth = map(f.size, ("heads", "rows", "columns", "depth"))
        x = strided(f, site, "x", alignment(site.sizes["depth"]), width)
        y = strided(f, site, "y", alignment(site.sizes["depth" if site.transposed else "columns"]), width)
        out = f.buffer("out", site.dtype, math.gcd(alignment(site.sizes["columns"]), width))

        def start(name: str) -> Callable[[Value], Value]:
            return lambda item: row_start(f, name, item // heads, item % heads, f.value(0))

        def finish(item: Value, row: Value, column: Value, sums: list[Value]) -> None:
            out.put((item * rows + row) * columns, column, columns, sums)

        right = (dense if site.transposed else turned)(y, start("y"), f.size("y_row"), columns, depth, width)
        return dense(x, start("x"), f.size("x_row"), rows, depth, width), right, finish

    counts = (lambda n: n["batch"] * n["heads"]), (lambda n: n["rows"]), (lambda n: n["columns"])
    return gemm(Product("batched", site.dtype, site.sizes, *counts, site.sizes["depth"].value, bind), family, None)
