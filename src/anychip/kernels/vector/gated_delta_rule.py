"""The gated delta rule. A task takes some columns of one head's state along a run, and keeps them in the cache."""

from functools import partial

from anychip.core.sizes import ceil_div, round_up
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import Buffer, Matrix
from anychip.kernels.dsl.elementary import exp
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.runs import Run
from anychip.kernels.dsl.tiles import fill
from anychip.kernels.dsl.values import Value, fma, sqrt
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Launch
from anychip.kernels.registry import register
from anychip.kernels.sites import L2_EPSILON, GatedDeltaRule
from anychip.kernels.vector.pages import head_rows, index_at

_VECTORS = 4  # in a task's part of a row


@register(GatedDeltaRule, "vector", supports=[FLOATS, "normalizes"])
def gated_delta_rule(site: GatedDeltaRule, unit: VectorUnit) -> Launch:
    f, depth = Function(unit, site.sizes), site.key_size
    width = min(_VECTORS * f.lanes, round_up(site.value_size, f.lanes))
    strips = ceil_div(site.value_size, width)
    given = {name: f.input(name, site.dtype) for name in "qkv"}
    g, beta, runs, saves = (
        f.input("g", "f32"),
        f.input("beta", "f32"),
        f.input("run_list", "i32"),
        f.input("saves", "i32"),
    )
    states, out = f.result("f32").by(width), f.result(site.dtype).by(width)
    state = Matrix(f.stack(depth * width).by(width), width)
    query, key = (f.stack(round_up(depth, f.lanes)) for _ in range(2))

    def stage(row: Buffer, target: Buffer) -> Value:
        """Copy a query or a key, and give the factor that normalises it."""
        squares = [f.splat(0)]
        for start, mask in f.vectors(depth, carry=squares):
            target.store(start, part := row.load(start, mask))
            squares[0] = fma(part, part, squares[0])
        return 1 / sqrt(squares[0].sum() + L2_EPSILON) if site.normalizes else f.scalar(1)

    with f.task() as (number, run_number):
        run, head, left = Run(f, partial(index_at, runs), run_number), number // strips, number % strips * width
        inside = f.first_lanes(site.value_size - left, width) if site.value_size % width else None
        q, k = (head_rows(f, name, given[name], head // (site.heads // site.key_heads)) for name in "qk")
        v = head_rows(f, "v", given["v"].by(width) + left, head)
        results = Matrix(out + (head * site.value_size + left), site.heads * site.value_size)

        def stored(slot: Value) -> Matrix:
            return Matrix(states + ((slot * site.heads + head) * (depth * site.value_size) + left), site.value_size)

        for token in run.spare_tokens():
            results.row(token).store(0, f.splat(0, width), inside)
        with f.when((run.count > 0) & run.slot.equals(0)):
            fill(f, state.start, depth * width, 0)
        with f.when((run.count > 0) & (run.slot > 0)):
            for row in f.range(0, depth):
                state.row(row).store(0, stored(run.slot).row(row).load(0, inside))
        for token in f.range(run.first, run.end):
            query_scale, key_scale = stage(q.row(token), query) * depth**-0.5, stage(k.row(token), key)
            decay, rate = exp(f.splat(0, 1) + g[token * site.heads + head]).sum(), beta[token * site.heads + head]
            recalled, result = [f.splat(0, width)], [f.splat(0, width)]
            for row in f.range(0, depth, carry=recalled):
                recalled[0] = fma(key[row], state.row(row).load(), recalled[0])
            correction = (v.row(token).load(0, inside) - recalled[0] * (decay * key_scale)) * (rate * key_scale)
            for row in f.range(0, depth, carry=result):
                state.row(row).store(0, new := fma(key[row], correction, state.row(row).load() * decay))
                result[0] = fma(query[row], new, result[0])
            results.row(token).store(0, result[0] * query_scale, inside)
            with f.when((slot := index_at(saves, token)) > 0):
                for row in f.range(0, depth):
                    stored(slot).row(row).store(0, state.row(row).load(), inside)

    return f.launch("vector.gated_delta_rule", f"{width} columns", lambda sizes: (site.heads * strips, sizes["runs"]))
