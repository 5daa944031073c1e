"""The operations that kernels implement, each described by what is known at compile time.

Buffers are flat, row-major and aligned to 64 bytes. They are not padded: a kernel reads and writes nothing outside
them. Arithmetic accumulates in f32 whatever the element type.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from anychip.weights.packing import Element, Packing

Activation = Literal["relu", "gelu", "gelu_tanh", "quick_gelu", "silu", "tanh", "relu6", "hardswish"]


@dataclass(frozen=True)
class Size:
    """A count, stride or offset, in elements. A kernel may bake in a known one, or ask for any one at run time."""

    value: int | None = None
    multiple: int = 1  # when `value` is unknown, it is still a multiple of this

    def divisible_by(self, divisor: int) -> bool:
        return (self.multiple if self.value is None else self.value) % divisor == 0


@dataclass(frozen=True)
class Band:
    """The calls that one launch of a site serves, by their `work`. Other launches serve the others."""

    above: int = 0
    most: int | None = None

    def holds(self, work: Any) -> Any:
        """1 or 0. Like a formula, it takes a symbol too."""
        return (work > self.above) * (1 if self.most is None else 1 - (work > self.most))

    def shared_with(self, other: "Band") -> "Band | None":
        above = max(self.above, other.above)
        most = min((band.most for band in (self, other) if band.most is not None), default=None)
        return Band(above, most) if most is None or above < most else None


@dataclass(frozen=True)
class Linear:
    """`activation(x @ weight.T + bias) + residual`.

    Buffers: `x` [rows, inputs], `weight` [outputs, inputs], `bias` [outputs], `residual` and the result
    [rows, outputs]. Sizes: `rows`.

    With a `packing`, `weight` is its codes, and its other parts are buffers too. If it `rounds`, then `x` and
    `row_scales` are what a `Rounding` made.
    """

    dtype: str
    sizes: Mapping[str, Size]
    inputs: int
    outputs: int
    bias: bool = False
    activation: Activation | None = None
    residual: bool = False
    transposed: bool = False  # `weight` is [inputs, outputs], unless the kernel asks for a layout
    # `weight` and `bias` have twice the outputs. The activation of the first half is multiplied by the second half.
    gated: bool = False
    wide_result: bool = False  # it is f32
    packing: Packing | None = None
    tf32: bool = False  # f32 may be multiplied with 10 bits after the point
    band: Band | None = None


@dataclass(frozen=True)
class Rounding:
    """Round `x * multipliers` to `element`, with a scale for each row or each image that makes its peak the largest.

    Buffers: `x` [images, rows, width], and `multipliers` [width] in f32. The result is the scales, in f32, and the
    scratch buffer gets the codes, in whatever form the target's products read. Sizes: `images` and `rows`.

    Images take two stages: "scales" makes no codes, and "images" reads its result as `row_scales`. That has room for a
    scale for each row, and what is in it is between those two kernels.
    """

    dtype: str
    sizes: Mapping[str, Size]
    width: int
    element: Element
    multipliers: bool = False
    stage: Literal["rows", "scales", "images"] = "rows"


@dataclass(frozen=True)
class Batched:
    """`x @ y`, for each batch item and head.

    Buffers: the result [batch, heads, rows, columns], and `x` [.., rows, depth] and `y` [.., depth, columns], which are
    read through strides as attention's are. Sizes: those five, and `_offset`, `_batch`, `_head` and `_row` for both.
    """

    dtype: str
    sizes: Mapping[str, Size]
    transposed: bool = False  # `y` is [.., columns, depth]
    tf32: bool = False


@dataclass(frozen=True)
class Attention:
    """`softmax(q @ k.T * scale + mask) @ v`, for each batch item and head.

    Buffers: `q`, `k`, `v`, `mask` and the result, `out`. Each is read through strides, so that a transposed,
    broadcast or sliced operand needs no copy: element [b, h, i, d] of `q` is at
    `q_offset + b * q_batch + h * q_head + i * q_row + d`. Query head `h` uses key and value head
    `h // (heads // kv_heads)`.

    Sizes: `batch`, `queries`, `keys`, and `_offset`, `_batch`, `_head` and `_row` for each of `q`, `k`, `v` and
    `out`. With a mask, the same four for `mask`, and `mask_column`. Any stride but `out`'s may be zero.
    """

    dtype: str
    sizes: Mapping[str, Size]
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    scale: float
    causal: bool = False  # query i sees keys 0..i
    mask: str | None = None  # "bool": a byte for each score, zero hides it. A float type: added to the scores.
    empty_rows: Literal["zero", "nan"] = "zero"  # the result for a query whose scores are all -inf
    window: int = 0  # if there is one, query i sees no key before i - window + 1
    fill: float = 0.0  # if there is one, it replaces each score where the mask is false or -inf
    tf32: bool = False
    band: Band | None = None


@dataclass(frozen=True)
class Norm:
    """Layer norm over the last axis, or RMS norm when `centered` is false.

    Buffers: `x` and the result [rows, width], `weight` and `bias` [width]. Sizes: `rows`.

    A `residual` is added to `x` first. With `keeps_sum`, the scratch buffer gets that sum.
    """

    dtype: str
    sizes: Mapping[str, Size]
    width: int
    epsilon: float
    centered: bool = True
    weight: bool = True
    bias: bool = True
    wide_input: bool = False  # `x` is f32
    wide_weights: bool = False  # `weight` and `bias` are f32
    residual: bool = False
    keeps_sum: bool = False


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of an image. The padding after the image follows from the result's size."""

    taps: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0


@dataclass(frozen=True)
class Convolution:
    """`activation(convolution(x, weight) + bias) + residual`, on images with their channels last.

    Buffers: `x` [batch, height, width, channels], `weight` [outputs, channels / groups, down.taps, across.taps], `bias`
    [outputs], `residual` and the result [batch, out_height, out_width, outputs]. Sizes: those five.
    """

    dtype: str
    sizes: Mapping[str, Size]
    channels: int
    outputs: int
    down: Slide
    across: Slide
    groups: int = 1
    bias: bool = False
    activation: Activation | None = None
    residual: bool = False
    residual_first: bool = False  # it is added before the activation
    unpadded: bool = False  # every window is known to be inside the image
    packing: Packing | None = None  # as for `Linear`. Inputs are rounded by image, unless it is `pointwise`.
    tf32: bool = False
    band: Band | None = None

    @property
    def pointwise(self) -> bool:
        return self.groups == 1 and self.down == self.across == Slide(1) and self.unpadded


@dataclass(frozen=True)
class Pooling:
    """The greatest value in each window, or the mean with the padding counted. Buffers and sizes as for convolution."""

    dtype: str
    sizes: Mapping[str, Size]
    channels: int
    down: Slide
    across: Slide
    kind: Literal["max", "mean"]


@dataclass(frozen=True)
class Rotary:
    """`x * cos + cat(-second half of x, first half) * sin`, along the last axis.

    Buffers: the result [batch, heads, rows, width], and `x`, `cos` and `sin`, which are read through strides as
    attention's are. Sizes: `batch`, `rows`, and `_offset`, `_batch`, `_head` and `_row` for each of the three.
    """

    dtype: str
    sizes: Mapping[str, Size]
    heads: int
    width: int


@dataclass(frozen=True)
class PageStore:
    """Put each token's keys and values into its page. `paging` has the layouts.

    Buffers: `k` and `v`, which are read through strides as attention's are, `positions`, `starts`, `table`, and the
    result, which is the cache itself. Sizes: `tokens`, and the strides.
    """

    dtype: str
    sizes: Mapping[str, Size]
    heads: int
    width: int


@dataclass(frozen=True)
class PagedAttention:
    """Causal attention to the keys and values in a cache.

    Buffers: `q`, through strides, `cache`, `positions`, `starts`, `table`, `span_list`, and the result
    [tokens, heads, head_size]. Sizes: `tokens`, `spans`, `entries` and the strides.

    A GPU takes three stages. "parts" shares out the keys of each span of one token, and leaves its sums in the scratch
    buffer, which "join" reads as `partials`. "spans" does the longer spans.
    """

    dtype: str
    sizes: Mapping[str, Size]
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # as for `Attention`
    softcap: float = 0.0  # if there is one, a score becomes `softcap * tanh(score / softcap)`
    stage: Literal["all", "parts", "join", "spans"] = "all"

    def unpaged(self) -> Attention:
        """For one span."""
        shape = self.heads, self.kv_heads, self.head_size, self.head_size
        return Attention(self.dtype, {"queries": Size()}, *shape, self.scale, causal=True, window=self.window)


@dataclass(frozen=True)
class Sampling:
    """Choose a token from each row of logits, as `runtime.sampling` defines it.

    Buffers: `logits` [rows, vocabulary], `settings`, `edits`, and the result, which is the choices. Sizes: `rows`.
    """

    dtype: str
    sizes: Mapping[str, Size]
    vocabulary: int


Stepping = PageStore | PagedAttention | Sampling
Site = Linear | Batched | Attention | Norm | Convolution | Pooling | Rotary | Rounding | Stepping
Banded = Linear | Convolution | Attention
# Tuning files of format 1 name a site without these, so they are written only where they are set.
_OPTIONAL = frozenset({"tf32", "band", "window", "keeps_sum", "packing", "fill"})
_NESTED = {"down": Slide, "across": Slide, "band": Band, "packing": Packing}


def work(site: Banded, sizes: Mapping[str, Any]) -> Any:
    """The rows of a product, or the queries of attention."""
    if isinstance(site, Convolution):
        return sizes["batch"] * sizes["out_height"] * sizes["out_width"]
    return sizes["queries" if isinstance(site, Attention) else "rows"]


def serves(site: Site | None, sizes: Mapping[str, Any]) -> Any:
    """1 if a call of these sizes is within the site's band, and otherwise 0."""
    return site.band.holds(work(site, sizes)) if isinstance(site, Banded) and site.band else 1


def encode(site: Site) -> dict[str, Any]:
    """As plain values, for JSON."""
    fields = {name: value for name, value in asdict(site).items() if value or name not in _OPTIONAL}
    return {"op": type(site).__name__, **fields}


def decode(encoded: Mapping[str, Any]) -> Site:
    kind = next(kind for kind in get_args(Site) if kind.__name__ == encoded["op"])
    fields = {name: _NESTED[name](**value) if name in _NESTED else value for name, value in encoded.items()}
    fields["sizes"] = {name: Size(**size) for name, size in encoded["sizes"].items()}
    site: Site = kind(**{name: value for name, value in fields.items() if name != "op"})
    return site
