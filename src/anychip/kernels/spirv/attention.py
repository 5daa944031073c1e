"""Flash attention, with a workgroup for a block of each head's queries."""

import math

from anychip.core.records import replace
from anychip.core.sizes import ceil_div, round_up
from anychip.core.target import Spirv
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import NARROW
from anychip.kernels.dsl.values import Value, at_most
from anychip.kernels.features import FLOATS, MASKS
from anychip.kernels.launch import Declined, Launch, TripCount, decline_attention
from anychip.kernels.registry import register
from anychip.kernels.sites import Attention
from anychip.kernels.spirv.cooperative_attention import cooperative_walk
from anychip.kernels.spirv.heads import Head, Walk
from anychip.kernels.spirv.strides import row_start, strided
from anychip.kernels.spirv.tiled_attention import tiled_walk

MAX_VALUE_SIZE = 512
_MAX_COLUMNS = 256  # that a walk has the registers for


def walk_for(site: Attention, family: Spirv) -> Walk:
    if site.value_size > _MAX_COLUMNS:
        return _in_parts(site, family)
    cooperates = family.tile and site.dtype in NARROW and site.head_size <= _MAX_COLUMNS
    return cooperative_walk(site, family) if cooperates else tiled_walk(site)


def _in_parts(site: Attention, family: Spirv) -> Walk:
    """A walk for each part of the values' columns in turn. Each computes the scores again."""
    parts = ceil_div(site.value_size, _MAX_COLUMNS)
    narrow = replace(site, value_size=round_up(ceil_div(site.value_size, parts), 16))
    walk = walk_for(narrow, family)

    def attend(head: Head, top: Value) -> None:
        def part(left: Value) -> Head:
            def start(name: str, row: Value) -> Value:
                return head.start(name, row) + left if name in ("v", "out") else head.start(name, row)

            return replace(head, site=narrow, start=start, part=at_most(site.value_size - left, narrow.value_size))

        for left in head.f.range(0, site.value_size, narrow.value_size):
            walk.attend(part(left), top)
            head.f.barrier()

    return replace(walk, config=f"{walk.config}, in {parts} parts", steps=parts * (walk.steps + 1), attend=attend)


@register(Attention, "spirv", supports=[FLOATS, MASKS, "causal", "empty_rows=nan", "window", "fill"])
def flash_attention(site: Attention, family: Spirv) -> Launch | Declined:
    if declined := decline_attention(site, math.inf, MAX_VALUE_SIZE):
        return declined
    walk = walk_for(site, family)
    f, widths = Shader(site.sizes, walk.threads, walk.subgroup), (site.head_size, site.head_size, site.value_size)
    buffers = {name: strided(f, site, name, width, walk.run) for name, width in zip("qkv", widths, strict=True)}
    buffers |= {"mask": f.buffer("mask", site.mask)} if site.mask else {}
    buffers["out"] = strided(f, site, "out", site.value_size, walk.run)
    queries, keys = f.value(f.size("queries")), f.value(f.size("keys"))
    blocks = ceil_div(queries, walk.queries)

    with f.workgroup(blocks * site.heads * f.size("batch")) as tile:
        top, head, item = tile % blocks * walk.queries, tile // blocks % site.heads, tile // blocks // site.heads

        def start(name: str, row: Value) -> Value:
            return row_start(f, name, item, head // (site.heads // site.kv_heads) if name in ("k", "v") else head, row)

        walk.attend(Head(f, site, buffers, start, queries, keys), top)

    known = site.sizes["keys"].value
    fixed = walk.steps * (ceil_div(known or 0, walk.keys) + 2)
    steps = TripCount(fixed, None if known else "keys", walk.steps, walk.keys)
    return f.finish(
        "attention", walk.config, lambda n: ceil_div(n["queries"], walk.queries) * site.heads * n["batch"], steps
    )
