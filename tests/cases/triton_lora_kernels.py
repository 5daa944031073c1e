"""Cases for the Triton kernels of a LoRA term. Each stage is one of its own."""

import math
from functools import partial

import numpy as np
import torch

from anychip.core import lora
from anychip.kernels.lora_sites import LoraExpand, LoraShrink
from anychip.kernels.sites import Size
from anychip.ops.lora import LORA
from cases.triton_builders import DTYPES, Case, poison, random

SIZES = dict.fromkeys(("tokens", "tiles", "ranks"), Size())
ROWS = np.array([[0, 0], [0, 3], [3, 19], [22, 16]], np.int32)  # the last adapter's rows end the pool
NUMBERS = np.array([2] * 9 + [0, 1, 3, 0, 0] * 5 + [2] * 10 + [0])


def _operands(dtype, inputs, widths, numbers=NUMBERS, is_changed=True):
    """With empty tiles, as a recording pads them."""
    rank_list, tile_list = lora.index(numbers, ROWS).values()
    tile_list = np.pad(tile_list, ((0, 2), (0, 0))) if numbers.any() else tile_list[:1]
    pool = random(dtype, ROWS[-1].sum(), lora.pool_width(inputs, widths), scale=inputs**-0.25 / 2)
    lists = {"rank_list": torch.tensor(rank_list), "tile_list": torch.tensor(tile_list)}
    buffers = {"x": random(dtype, len(numbers), inputs), "pool": pool if is_changed else pool[:1] * 0, **lists}
    return buffers, {"tokens": len(numbers), "tiles": len(tile_list), "ranks": len(buffers["pool"])}


def _hidden(site, buffers):
    """NaN wherever the kernel need not write."""
    x, pool = buffers["x"].double(), buffers["pool"].double()
    hidden = torch.full((len(x), len(site.widths), site.splits, site.pitch), math.nan, dtype=torch.float64)
    for token, (first, rank) in enumerate(buffers["rank_list"].tolist() if len(pool) > 1 else ()):
        a = pool[first : first + rank, : len(site.widths) * site.inputs].unflatten(1, (-1, site.inputs))
        hidden[token, ..., : math.ceil(rank / 16) * 16] = 0
        for split, products in enumerate((a * x[token]).split(site.depth, 2)):
            hidden[token, :, split, :rank] = products.sum(2).T
    return hidden


def shrink(dtype, inputs, widths) -> Case:
    (buffers, sizes), site = (
        _operands(dtype, inputs, widths),
        LoraShrink(dtype, SIZES, inputs, widths, 19, inputs % 32 == 0),
    )
    hidden = _hidden(site, buffers)
    return Case(
        site,
        sizes,
        buffers | {"after": torch.zeros(1, dtype=torch.int8), "out": poison("f32", *hidden.shape)},
        lambda: hidden,
        None,
    )


class InPlace(Case):
    def operands(self, launch):
        return (*launch.inputs, "out"), 0


def expand(dtype, inputs, widths, activation=None, gated=False, wide=False, **batch) -> Case:
    buffers, sizes = _operands(dtype, inputs, widths, **batch)
    site = LoraExpand(dtype, SIZES, inputs, widths, 19, activation, gated, wide and dtype != "f32")
    sums = random(site.result_dtype, sizes["tokens"], sum(widths))
    given = sums.double(), buffers["x"].double(), *map(buffers.get, ("pool", "rank_list", "tile_list"))
    expected = LORA(*given, widths=widths, max_rank=19, activation=activation, gated=gated)
    buffers["hidden"] = _hidden(site, buffers).to(DTYPES["f32"])
    buffers |= (
        {"sums": sums, "out": poison(site.result_dtype, *expected.shape)} if activation else {"out": sums.clone()}
    )
    return (Case if activation else InPlace)(site, sizes, buffers, lambda: expected, None)


_GATED = partial(expand, inputs=64, widths=(136, 136), activation="silu", gated=True)
CASES = {
    "lora, shrink": partial(shrink, inputs=1024, widths=(8, 8, 8)),
    "lora, shrink, odd": partial(shrink, inputs=1101, widths=(5,)),
    "lora, shrink, narrow": partial(shrink, inputs=24, widths=(5, 3)),
    "lora, expand": partial(expand, inputs=1024, widths=(264, 64, 64)),
    "lora, expand, odd and wide": partial(expand, inputs=1101, widths=(1, 259, 7), wide=True),
    "lora, expand, activated": partial(expand, inputs=24, widths=(61,), activation="gelu_tanh"),
    "lora, expand, gated": _GATED,
    "lora, expand, halves of one part": partial(_GATED, widths=(70,)),
    "lora, expand, no adapter in the step": partial(_GATED, numbers=NUMBERS * 0),
    "lora, expand, no adapter for the layer": partial(_GATED, is_changed=False),
}
