"""The operations that kernels implement, each described by what is known at compile time.

Buffers are flat, row-major and aligned to 64 bytes. They are not padded: a kernel reads and writes nothing outside
them. Arithmetic accumulates in f32 whatever the element type.

Tuning files and `.anychip` files hold sites, so each class and field has a wire name that is fixed whatever its name
here. A field may be added, with a default. It is then a feature, which kernels decline until they list it.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from anychip.core.records import replace
from anychip.core.shapes import TensorType
from anychip.weights.packing import Element, Packing

Activation = Literal["relu", "gelu", "gelu_tanh", "quick_gelu", "silu", "tanh", "relu6", "hardswish"]
# ONNX's usual GRU applies its reset gate before the product with the hidden state, and PyTorch's after it.
Cell = Literal["lstm", "gru", "gru_reset_first", "tanh", "relu"]
GateOrder = Literal["pytorch", "onnx"]
Weighing = Literal["scores", "softmax", "top_softmax"]
# What a KV cache holds. The size `fp8` is 1 for floats and 2 for fp8. "either" serves both, and if a site has that
# size, "float" and "fp8" each serve only the calls with their own.
CacheType = Literal["float", "fp8", "either"]
MANY_ROWS = 768
L2_EPSILON = 1e-6
STRIDES = ("_offset", "_batch", "_head", "_row", "_column")  # the endings of the sizes that are not counts


class Size(Struct, frozen=True, forbid_unknown_fields=True):
    """A count, stride or offset, in elements. A kernel may bake in a known one, or ask for any one at run time."""

    value: int | None = field(name="value", default=None)
    multiple: int = field(name="multiple", default=1)  # when `value` is unknown, it is still a multiple of this

    def divisible_by(self, divisor: int) -> bool:
        return (self.multiple if self.value is None else self.value) % divisor == 0


class Band(Struct, frozen=True, forbid_unknown_fields=True):
    """The calls that one launch of a site serves, by their `work`. Other launches serve the others."""

    above: int = field(name="above", default=0)
    max_work: int | None = field(name="most", default=None)

    def holds(self, work: Any) -> Any:
        """1 if the band includes `work`, and otherwise 0. Like a formula, it takes a symbol too."""
        return (work > self.above) * (1 if self.max_work is None else 1 - (work > self.max_work))

    def shared_with(self, other: "Band") -> "Band | None":
        above = max(self.above, other.above)
        maximum = min((band.max_work for band in (self, other) if band.max_work is not None), default=None)
        return Band(above, maximum) if maximum is None or above < maximum else None


class Site(Struct, frozen=True, tag_field="op", forbid_unknown_fields=True):
    """One use of an op. Each op has a subclass."""

    dtype: str = field(name="dtype")
    sizes: Mapping[str, Size] = field(name="sizes")

    @property
    def op(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def empty_size(self) -> str | None:
        """The name of a count that is known to be zero."""
        return next((name for name, size in self.sizes.items() if size.value == 0 and not name.endswith(STRIDES)), None)


class Linear(Site, frozen=True, tag="Linear"):
    """`activation(x @ weight.T + bias) + residual`.

    Buffers: `x` [rows, inputs], `weight` [outputs, inputs], `bias` [outputs], `residual` and the result
    [rows, outputs]. Sizes: `rows`.

    With a `packing`, `weight` is its codes, and its other parts are buffers too. If it `rounds`, then `x` and
    `row_scales` are what a `Rounding` made.
    """

    inputs: int = field(name="inputs")
    outputs: int = field(name="outputs")
    bias: bool = field(name="bias", default=False)
    activation: Activation | None = field(name="activation", default=None)
    residual: bool = field(name="residual", default=False)
    # `weight` is [inputs, outputs], unless the kernel asks for a layout.
    transposed: bool = field(name="transposed", default=False)
    # `weight` and `bias` have twice the outputs. The activation of the first half is multiplied by the second half.
    gated: bool = field(name="gated", default=False)
    wide_result: bool = field(name="wide_result", default=False)  # it is f32
    packing: Packing | None = field(name="packing", default=None)
    tf32: bool = field(name="tf32", default=False)  # f32 may be multiplied with 10 bits after the point
    band: Band | None = field(name="band", default=None)
    # In calls of more than `MANY_ROWS`, the buffer `unpacked` has the weight as an `Unpacking` made it.
    unpacked: bool = field(name="unpacked", default=False)


class Unpacking(Site, frozen=True, tag="Unpacking"):
    """A quantized weight's values, for a product with so many rows that unpacking it in each tile would cost more.

    Buffers: the weight's parts, as for `Linear`. The scratch buffer gets the values [outputs, inputs], and the result
    is one element that nothing writes. Sizes: the product's `rows`.
    """

    inputs: int = field(name="inputs")
    outputs: int = field(name="outputs")
    packing: Packing = field(name="packing")
    band: Band | None = field(name="band", default=None)


class Rounding(Site, frozen=True, tag="Rounding"):
    """Round `x * multipliers` to `element`, with a scale for each row or each image that makes its peak the largest.

    Buffers: `x` [images, rows, width], and `multipliers` [width] in f32. The result is the scales, in f32, and the
    scratch buffer gets the codes, in whatever form the target's products read. Sizes: `images` and `rows`.

    Images take two stages: "scales" makes no codes, and "images" reads its result as `row_scales`. That has room for a
    scale for each row, and what is in it is between those two kernels.
    """

    width: int = field(name="width")
    element: Element = field(name="element")
    multipliers: bool = field(name="multipliers", default=False)
    stage: Literal["rows", "scales", "images"] = field(name="stage", default="rows")


class Batched(Site, frozen=True, tag="Batched"):
    """`x @ y`, for each batch item and head.

    Buffers: the result [batch, heads, rows, columns], and `x` [.., rows, depth] and `y` [.., depth, columns], which are
    read through strides as attention's are. Sizes: those five, and `_offset`, `_batch`, `_head` and `_row` for both.
    """

    transposed: bool = field(name="transposed", default=False)  # `y` is [.., columns, depth]
    tf32: bool = field(name="tf32", default=False)


class Attention(Site, frozen=True, tag="Attention"):
    """`softmax(q @ k.T * scale + mask) @ v`, for each batch item and head.

    Buffers: `q`, `k`, `v`, `mask` and the result, `out`. Each is read through strides, so that a transposed,
    broadcast or sliced operand needs no copy: element [b, h, i, d] of `q` is at
    `q_offset + b * q_batch + h * q_head + i * q_row + d`. Query head `h` uses key and value head
    `h // (heads // kv_heads)`.

    Sizes: `batch`, `queries`, `keys`, and `_offset`, `_batch`, `_head` and `_row` for each of `q`, `k`, `v` and
    `out`. With a mask, the same four for `mask`, and `mask_column`. Any stride but `out`'s may be zero.
    """

    heads: int = field(name="heads")
    kv_heads: int = field(name="kv_heads")
    head_size: int = field(name="head_size")
    value_size: int = field(name="value_size")
    scale: float = field(name="scale")
    causal: bool = field(name="causal", default=False)  # query i sees keys 0..i
    # "bool": a byte for each score, zero hides it. A float type: added to the scores.
    mask: str | None = field(name="mask", default=None)
    # The result for a query whose scores are all -inf.
    empty_rows: Literal["zero", "nan"] = field(name="empty_rows", default="zero")
    window: int = field(name="window", default=0)  # if there is one, query i sees no key before i - window + 1
    # If there is one, it replaces each score where the mask is false, or has the `fill_marker`.
    fill: float = field(name="fill", default=0.0)
    tf32: bool = field(name="tf32", default=False)
    band: Band | None = field(name="band", default=None)


def fill_marker(fill: float) -> float:
    """What a float mask has where a score is to be filled. Beside a finite fill, -inf is added like any bias."""
    return -math.inf if fill == -math.inf else math.inf


class Norm(Site, frozen=True, tag="Norm"):
    """Layer norm over the last axis, or RMS norm when `centered` is false.

    Buffers: `x` and the result [rows, width], `weight` and `bias` [width]. Sizes: `rows`.

    A `residual` is added to `x` first. With `keeps_sum`, that sum is a second result.
    """

    width: int = field(name="width")
    epsilon: float = field(name="epsilon")
    centered: bool = field(name="centered", default=True)
    weight: bool = field(name="weight", default=True)
    bias: bool = field(name="bias", default=True)
    wide_input: bool = field(name="wide_input", default=False)  # `x` is f32
    wide_weights: bool = field(name="wide_weights", default=False)  # `weight` and `bias` are f32
    residual: bool = field(name="residual", default=False)
    keeps_sum: bool = field(name="keeps_sum", default=False)


class Slide(Struct, frozen=True, forbid_unknown_fields=True):
    """How a window moves along one axis of an image. The padding after the image follows from the result's size."""

    taps: int = field(name="taps")
    stride: int = field(name="stride", default=1)
    dilation: int = field(name="dilation", default=1)
    padding: int = field(name="padding", default=0)


class Convolution(Site, frozen=True, tag="Convolution"):
    """`activation(convolution(x, weight) + bias) + residual`, on images with their channels last.

    Buffers: `x` [batch, height, width, channels], `weight` [outputs, channels / groups, down.taps, across.taps], `bias`
    [outputs], `residual` and the result [batch, out_height, out_width, outputs]. Sizes: those five.
    """

    channels: int = field(name="channels")
    outputs: int = field(name="outputs")
    down: Slide = field(name="down")
    across: Slide = field(name="across")
    groups: int = field(name="groups", default=1)
    bias: bool = field(name="bias", default=False)
    activation: Activation | None = field(name="activation", default=None)
    residual: bool = field(name="residual", default=False)
    residual_first: bool = field(name="residual_first", default=False)  # it is added before the activation
    unpadded: bool = field(name="unpadded", default=False)  # every window is known to be inside the image
    # As for `Linear`. Inputs are rounded by image, unless it is `pointwise`.
    packing: Packing | None = field(name="packing", default=None)
    tf32: bool = field(name="tf32", default=False)
    band: Band | None = field(name="band", default=None)

    @property
    def pointwise(self) -> bool:
        return self.groups == 1 and self.down == self.across == Slide(1) and self.unpadded


class Pooling(Site, frozen=True, tag="Pooling"):
    """The greatest value in each window, or the mean with the padding counted. Buffers and sizes as for convolution."""

    channels: int = field(name="channels")
    down: Slide = field(name="down")
    across: Slide = field(name="across")
    kind: Literal["max", "mean"] = field(name="kind")


class Rotary(Site, frozen=True, tag="Rotary"):
    """`x * cos + cat(-second half of x, first half) * sin`, along the last axis.

    Buffers: the result [batch, heads, rows, width], and `x`, `cos` and `sin`, which are read through strides as
    attention's are. Sizes: `batch`, `rows`, and `_offset`, `_batch`, `_head` and `_row` for each of the three.
    """

    heads: int = field(name="heads")
    width: int = field(name="width")
    # If there is one, each head first goes through an RMS norm, with the buffer `weight` [width] in f32.
    epsilon: float | None = field(name="epsilon", default=None)


class Recurrence(Site, frozen=True, tag="Recurrence"):
    """The steps of one recurrent layer, whose inputs have been projected. A second direction runs backwards.

    Buffers: `gates` [length, batch, sums], `weight` [sums, hidden] and `bias` [sums], where the sums run over the
    directions, the gates and the units. `state` [directions, batch, width] is f32, and has the hidden state and then
    an LSTM's cell state. The results are the hidden states [length, batch, directions * hidden], and the last state.
    Sizes: `length` and `batch`.

    With `lengths` [batch] in i32, a sequence keeps its state and gives zeros at each position from its length on.
    Lengths are only compared, so any value is safe.
    """

    cell: Cell = field(name="cell")
    hidden: int = field(name="hidden")
    order: GateOrder = field(name="order", default="pytorch")
    bidirectional: bool = field(name="bidirectional", default=False)
    reverse: bool = field(name="reverse", default=False)  # its only direction runs backwards
    batch_first: bool = field(name="batch_first", default=False)  # in `gates` and the first result
    bias: bool = field(name="bias", default=False)
    lengths: bool = field(name="lengths", default=False)
    # If it is given, an LSTM has so many units, and the buffer [directions * hidden, units] makes its hidden state.
    projection: int = field(name="projection", default=0)
    # "reset" clears the counters by which the tasks of "shared" divide each step among them.
    stage: Literal["all", "reset", "shared"] = field(name="stage", default="all")

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def gates(self) -> str:
        return gate_names(self.cell, self.order)

    @property
    def units(self) -> int:
        return self.projection or self.hidden

    @property
    def width(self) -> int:
        """Of one sequence's state."""
        return self.hidden + self.units * (self.cell == "lstm")

    @property
    def phases(self) -> int:
        """The products in a step that follow one another. A second one reads a value of every unit."""
        return 2 if self.projection or self.cell == "gru_reset_first" else 1


def gate_names(cell: Cell, order: GateOrder) -> str:
    """PyTorch's letter for each gate of a cell, in the order of the weights' rows."""
    if cell == "lstm":
        return "iofg" if order == "onnx" else "ifgo"
    return "h" if cell in ("tanh", "relu") else "zrn" if order == "onnx" else "rzn"


class PageStore(Site, frozen=True, tag="PageStore"):
    """Put each token's keys and values into its page. `paging` has the layouts.

    Buffers: `k` and `v`, which are read through strides as attention's are, `positions`, `starts`, `table`, and the
    result, which is the cache itself. Sizes: `tokens`, and the strides.
    """

    heads: int = field(name="heads")
    width: int = field(name="width")
    cache: CacheType = field(name="cache", default="float")


class PagedAttention(Site, frozen=True, tag="PagedAttention"):
    """Attention to the keys and values in a cache. A token sees the keys up to its position.

    Buffers: `q`, through strides, `cache`, `positions`, `starts`, `table`, `span_list`, and the result
    [tokens, heads, head_size]. Sizes: `tokens`, `spans`, `entries` and the strides.

    With a window, `starts` may be negative: the table needs no entry for a page that ends more than `SPAN` keys before
    the window of a span's first token.

    A GPU takes three stages. "parts" shares out the keys of each span of one token, and leaves its sums in the scratch
    buffer, which "join" reads as `partials`. "spans" does the longer spans.
    """

    heads: int = field(name="heads")
    kv_heads: int = field(name="kv_heads")
    head_size: int = field(name="head_size")
    scale: float = field(name="scale")
    window: int = field(name="window", default=0)  # as for `Attention`
    # If there is one, a score becomes `softcap * tanh(score / softcap)`.
    softcap: float = field(name="softcap", default=0.0)
    stage: Literal["all", "parts", "join", "spans"] = field(name="stage", default="all")
    # With `ends` [tokens], which are equal within a span, a token also sees the keys before its end. A span whose
    # positions are all `-SPAN` sees only those.
    ends: bool = field(name="ends", default=False)
    # With `sinks` [heads], each head's softmax has one more logit, which has no value.
    sinks: bool = field(name="sinks", default=False)
    # If there are any, `bias` [heads, distances] is added to each score, at `position - key` or else the nearest index.
    distances: int = field(name="distances", default=0)
    cache: CacheType = field(name="cache", default="float")

    def unpaged(self) -> Attention:
        """The plain attention site of one span."""
        shape = self.heads, self.kv_heads, self.head_size, self.head_size
        return Attention(self.dtype, {"queries": Size()}, *shape, self.scale, causal=True, window=self.window)


class GatedDeltaRule(Site, frozen=True, tag="GatedDeltaRule"):
    """Linear attention with a matrix of state for each head, along runs of tokens.

    At each token `state *= exp(g)`, and then `state += outer(k, beta * (v - k @ state))`. The token's result is
    `q @ state / sqrt(key_size)`. Head `h` uses query and key head `h // (heads // key_heads)`.

    Buffers: `q`, `k` and `v`, which are read through strides as attention's are, and `g` and `beta` [tokens, heads] in
    f32. `run_list` and `saves` are as `ops.base.runs` describes. The results are the states themselves
    [slots, heads, key_size, value_size] in f32, and `out` [tokens, heads, value_size]. Sizes: `tokens`, `runs` and the
    strides.
    """

    heads: int = field(name="heads")
    key_heads: int = field(name="key_heads")
    key_size: int = field(name="key_size")
    value_size: int = field(name="value_size")
    # Each query and key is first divided by `sqrt(sum of its squares + L2_EPSILON)`.
    normalizes: bool = field(name="normalizes", default=False)


class CausalConvolution(Site, frozen=True, tag="CausalConvolution"):
    """A depthwise convolution along runs of tokens, whose last tap is the token itself.

    Buffers: `x` [tokens, channels], whose rows are read through `x_offset` and `x_row`, `weight` [channels, taps] and
    `bias` [channels]. `run_list` and `saves` are as `ops.base.runs` describes. The results are the states themselves
    [slots, reach, channels], which are the latest inputs with the oldest first, and `out` [tokens, channels]. Sizes:
    `tokens`, `runs` and the strides.
    """

    channels: int = field(name="channels")
    taps: int = field(name="taps")
    dilation: int = field(name="dilation", default=1)
    bias: bool = field(name="bias", default=False)
    silu: bool = field(name="silu", default=False)

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation


class Sampling(Site, frozen=True, tag="Sampling"):
    """Choose a token from each row of logits, as `core.sampling` defines it.

    Buffers: `logits` [rows, vocabulary], `settings`, `edits`, and the result, which is the choices. Sizes: `rows`.
    """

    vocabulary: int = field(name="vocabulary")
    penalties: bool = field(name="penalties", default=False)  # it has that buffer, and the rows' `latest` tokens
    masks: bool = field(name="masks", default=False)  # it has that buffer, and `mask_numbers`


class Routing(Site, frozen=True, tag="Routing"):
    """The `slots` experts with the greatest scores in each row, the best first. NaN is greatest, and ties keep order.

    Buffers: `scores` [rows, experts], and the results [rows, slots]: the shares in f32, and the experts in i32. A share
    is the score, its softmax among all the experts, or its softmax among those that were chosen. Sizes: `rows`.
    """

    experts: int = field(name="experts")
    slots: int = field(name="slots")
    weighing: Weighing = field(name="weighing", default="scores")


class ExpertSort(Site, frozen=True, tag="ExpertSort"):
    """Sort the *pairs* of a row and a slot by their experts. A pair's number is `row * slots + slot`.

    Buffers: `chosen` [rows, slots], and the result, which is the pairs in order. The scratch buffer says where each
    expert's are, in whatever form the target's products read. Sizes: `rows`.

    A GPU does not sort `few_rows`, since its products then take one pair at a time.
    """

    experts: int = field(name="experts")
    slots: int = field(name="slots")
    band: Band | None = field(name="band", default=None)


class GroupedLinear(Site, frozen=True, tag="GroupedLinear"):
    """`x @ weight[expert].T + bias[expert]`, for the expert that each row has chosen in each of its slots.

    Buffers: `x` [rows, inputs], `weight` [experts * sums, inputs], `bias` [experts, sums], `chosen` [rows, slots] in
    i32, `order` and `groups` from an `ExpertSort`, and the result [rows, slots, outputs]. Sizes: `rows`. A kernel reads
    the nearest expert for one that does not exist. A `packing` is as for `Linear`.
    """

    experts: int = field(name="experts")
    slots: int = field(name="slots")
    inputs: int = field(name="inputs")
    outputs: int = field(name="outputs")
    by_slot: bool = field(name="by_slot", default=False)  # `x` is [rows, slots, inputs]
    bias: bool = field(name="bias", default=False)
    # An output is `activation(first) * (second + shift)`, of two sums that are a half apart, or are neighbours.
    gate: Literal["halves", "pairs"] | None = field(name="gate", default=None)
    activation: Activation | None = field(name="activation", default=None)
    # If there is one, the first sum is clamped to it from above, and the second from both sides.
    limit: float = field(name="limit", default=0.0)
    shift: float = field(name="shift", default=0.0)
    # The result is [rows, outputs]: the sum over the slots, times `shares` [rows, slots] in f32.
    combines: bool = field(name="combines", default=False)
    # Before it combines, this stage may leave each slot's result in the buffer `products`.
    stage: Literal["all", "products"] = field(name="stage", default="all")
    packing: Packing | None = field(name="packing", default=None)
    band: Band | None = field(name="band", default=None)

    @property
    def sums(self) -> int:
        return self.outputs * (2 if self.gate else 1)

    def stacked(self) -> Linear:
        """The plain layer with the sums of every expert."""
        return Linear(self.dtype, self.sizes, self.inputs, self.experts * self.sums, self.bias, packing=self.packing)


def few_rows(site: ExpertSort | GroupedLinear) -> int:
    """So many rows seldom share an expert, and gain nothing by being sorted."""
    return min(max(site.experts // (4 * site.slots), 1), 4)


def max_rows(site: GroupedLinear) -> float:
    return site.sizes["rows"].value or (site.band and site.band.max_work) or math.inf


Banded = Linear | Unpacking | Convolution | Attention | ExpertSort | GroupedLinear


@dataclass(frozen=True)
class Call:
    """One use of a user's op. Its tensors are dense."""

    name: str
    inputs: Mapping[str, TensorType]
    results: tuple[TensorType, ...]
    attributes: Mapping[str, Any]  # its other arguments
    optional: tuple[str, ...] = ()  # the arguments, of either kind, that differ from their defaults

    @property
    def op(self) -> str:
        return self.name

    @property
    def empty_size(self) -> str | None:
        return "the size of every result" if all(0 in result.shape for result in self.results) else None


def work(site: Banded, sizes: Mapping[str, Any]) -> Any:
    """The rows of a product, or the queries of attention."""
    if isinstance(site, Convolution):
        return sizes["batch"] * sizes["out_height"] * sizes["out_width"]
    return sizes["queries" if isinstance(site, Attention) else "rows"]


def serves(site: Site | None, sizes: Mapping[str, Any]) -> Any:
    """1 if a call of these sizes is within the site's band, and otherwise 0."""
    return site.band.holds(work(site, sizes)) if isinstance(site, Banded) and site.band else 1


def unbanded(site: Site | None) -> Site | None:
    return replace(site, band=None) if isinstance(site, Banded) else site


@functools.cache
def fields_of(kind: type[Struct]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(kind)


def encode(site: Site) -> dict[str, Any]:
    """A site as plain values. Defaults are left out, so that a field that is added changes no other site's form."""
    return {"op": site.op, **_plain(site)}


def _plain(value: Any) -> Any:
    if isinstance(value, Struct):
        pairs = ((each, getattr(value, each.name)) for each in fields_of(type(value)))
        return {each.encode_name: _plain(found) for each, found in pairs if found != each.default}
    return {name: _plain(each) for name, each in value.items()} if isinstance(value, Mapping) else value


def decode(encoded: Mapping[str, Any]) -> Site | None:
    """The site that `encode` wrote, or `None` if it is no site that this release knows."""
    kind = next((kind for kind in Site.__subclasses__() if kind.__struct_config__.tag == encoded.get("op")), None)
    try:
        return msgspec.convert(encoded, kind) if kind else None
    except msgspec.ValidationError:
        return None
