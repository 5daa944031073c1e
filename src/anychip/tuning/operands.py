"""Seeded buffers for a site."""

import math
from collections.abc import Mapping

import numpy as np

from anychip.core.dtypes import NUMPY, Array
from anychip.kernels.sites import Attention, Convolution, Linear, Site
from anychip.kernels.timing import RESULT
from anychip.weights.packing import Packing, nearest

_WEIGHTS = ("weight", "codes", "scales", "zeros", "sums")
_BLOCK = 1_000_003  # random numbers, which repeat to fill a larger buffer


def can_make(site: Site) -> bool:
    return isinstance(site, Linear | Attention) or (isinstance(site, Convolution) and not site.packing)


def operands(site: Site, sizes: Mapping[str, int], like: Mapping[str, Array] | None = None) -> dict[str, Array]:
    """Every input that a kernel may ask for, in its plain layout, and zeros for the result.

    `like` is the same site's at other sizes, and its weights are used again.
    """
    random, made = np.random.default_rng(0), {name: array for name, array in (like or {}).items() if name in _WEIGHTS}
    for name, shape in _shapes(site, sizes).items():
        if name in made:
            continue
        if name == RESULT:
            made[name] = np.zeros(shape, NUMPY["f32" if getattr(site, "wide_result", False) else site.dtype])
        elif isinstance(site, Attention) and name == "mask":
            visible = random.random(shape, np.float32) < 0.9
            made[name] = (
                visible if site.mask == "bool" else np.where(visible, *np.array([0, -1e4], NUMPY[str(site.mask)]))
            )
        else:
            scale = math.prod(shape[1:]) ** -0.5 if name == "weight" else 1
            block = random.standard_normal(min(math.prod(shape), _BLOCK), np.float32) * scale
            made[name] = np.resize(block.astype(NUMPY[site.dtype]), shape)
    return made | _quantized(site, made) if isinstance(site, Linear) else made


def largest(site: Site, sizes: Mapping[str, int]) -> int:
    """The elements of the largest buffer that is not a weight."""
    return max(math.prod(shape) for name, shape in _shapes(site, sizes).items() if name not in _WEIGHTS)


def _quantized(site: Linear, plain: Mapping[str, Array]) -> dict[str, Array]:
    def rounded(matrix: Array, packing: Packing) -> dict[str, Array]:
        parts = nearest(matrix[: max(_BLOCK // site.inputs, 1)], packing).parts
        return {name: np.resize(part, (len(matrix), *part.shape[1:])) for name, part in parts.items()}

    if site.packing is None:
        return {}
    made = {} if "codes" in plain else rounded(plain["weight"], site.packing)
    if site.packing.rounds:
        x = rounded(plain["x"], site.packing)
        made |= {"x": x["codes"], "row_scales": x["scales"]}
    return made | {"weight": {**plain, **made}["codes"]}


def _shapes(site: Site, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    if isinstance(site, Attention):
        return _attention(site, sizes)
    if isinstance(site, Linear):
        rows, sums = sizes["rows"], site.outputs * (1 + site.gated)
        shapes: dict[str, tuple[int, ...]] = {"x": (rows, site.inputs), "weight": (sums, site.inputs)}
    else:
        assert isinstance(site, Convolution)
        rows, sums = sizes["batch"] * sizes["out_height"] * sizes["out_width"], site.outputs
        shapes = {
            "x": (sizes["batch"], sizes["height"], sizes["width"], site.channels),
            "weight": (sums, site.channels // site.groups, site.down.taps, site.across.taps),
        }
    shapes |= {"bias": (sums,)} if site.bias else {}
    return shapes | dict.fromkeys(["residual", RESULT] if site.residual else [RESULT], (rows, site.outputs))


def _attention(site: Attention, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    def span(name: str, heads: int, rows: int, columns: int) -> tuple[int]:
        counts = {"batch": sizes["batch"], "head": heads, "row": rows}
        last = sum((count - 1) * sizes[f"{name}_{axis}"] for axis, count in counts.items())
        return (sizes[f"{name}_offset"] + last + (columns - 1) * sizes.get(f"{name}_column", 1) + 1,)

    queries, keys = sizes["queries"], sizes["keys"]
    shapes: dict[str, tuple[int, ...]] = {
        "q": span("q", site.heads, queries, site.head_size),
        "k": span("k", site.kv_heads, keys, site.head_size),
        "v": span("v", site.kv_heads, keys, site.value_size),
        RESULT: span("out", site.heads, queries, site.value_size),
    }
    return shapes | ({"mask": span("mask", site.heads, queries, keys)} if site.mask else {})
