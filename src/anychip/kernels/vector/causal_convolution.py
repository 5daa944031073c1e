"""The causal convolution. A task takes some channels along a run, with their latest inputs in a ring of rows."""

from functools import partial

from anychip.core.sizes import ceil_div
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Matrix
from anychip.kernels.dsl.elementary import ACTIVATIONS
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.runs import Run
from anychip.kernels.dsl.tiles import copy_rows, fill
from anychip.kernels.dsl.values import at_most, fma
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Launch
from anychip.kernels.registry import register
from anychip.kernels.sites import CausalConvolution
from anychip.kernels.vector.pages import index_at

_BLOCK = 256  # channels


@register(CausalConvolution, "vector", supports=[FLOATS, "dilation", "bias", "silu"])
def causal_convolution(site: CausalConvolution, unit: VectorUnit) -> Launch:
    f, channels, reach = Function(unit, site.sizes), site.channels, site.reach
    x, weight = f.input("x", site.dtype), f.input("weight", site.dtype)
    bias = f.input("bias", site.dtype) if site.bias else None
    runs, saves = f.input("run_list", "i32"), f.input("saves", "i32")
    states, out = f.result(site.dtype), f.result(site.dtype)
    taps, ring = (Matrix(f.stack(rows * _BLOCK), _BLOCK) for rows in (site.taps, reach + 1))

    with f.task() as (number, run_number):
        run, left, exact = Run(f, partial(index_at, runs), run_number), number * _BLOCK, channels % f.lanes == 0
        width, results = at_most(channels - left, _BLOCK), Matrix(out + left, channels)
        inputs = Matrix(x + (left + f.size("x_offset")), f.size("x_row"))
        for token in run.spare_tokens():
            for start, mask in f.vectors(width, exact=exact):
                results.row(token).store(start, f.splat(0), mask)
        with f.when(run.count > 0):
            for start, mask in f.vectors(width, exact=exact):
                for tap in range(site.taps):
                    its_weights = weight + ((left + start) * site.taps + tap)
                    taps.row(tap).store(start, its_weights.gather(f.positions(0) * site.taps, mask))
            fill(f, ring.start, reach * _BLOCK, 0)
            with f.when(run.slot > 0):
                copy_rows(
                    f,
                    states + (run.slot * (reach * channels) + left),
                    channels,
                    ring.start,
                    _BLOCK,
                    reach,
                    width,
                    exact,
                )
        for offset in f.range(0, run.count):
            token, rows = run.first + offset, [ring.row((offset + n) % (reach + 1)) for n in range(reach + 1)]
            for start, mask in f.vectors(width, exact=exact):
                rows[reach].store(start, inputs.row(token).load(start, mask))
                total = bias.load(left + start, mask) if bias else f.splat(0)
                for tap, earlier in enumerate(rows[:: site.dilation]):
                    total = fma(earlier.load(start, mask), taps.row(tap).load(start), total)
                results.row(token).store(start, ACTIVATIONS["silu"](total) if site.silu else total, mask)
            with f.when((slot := index_at(saves, token)) > 0):
                for row in f.range(0, reach):
                    target = states + ((slot * reach + row) * channels + left)
                    copy_rows(f, ring.row((offset + row + 1) % (reach + 1)), 0, target, 0, 1, width, exact)

    blocks = ceil_div(channels, _BLOCK)
    return f.launch("vector.causal_convolution", f"{_BLOCK} channels", lambda sizes: (blocks, sizes["runs"]))
