"""Keep images with their channels last from one kernel to the next.

Each kernel's result is permuted back to PyTorch's order. That permutation moves down through the ops that can work in
either order, until it meets the next kernel's own and the two cancel.
"""

from anychip.core.shapes import Shape, TensorType
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import ELEMENTWISE
from anychip.lowering.ir.rewriter import Builder, rewrites

_RESHAPES = ("aten.view", "aten.unsqueeze", "aten.select.int")
_REDUCTIONS = ("aten.mean.dim", "aten.sum.dim_IntList", "aten.amax")


@rewrites(*ELEMENTWISE, *_RESHAPES, *_REDUCTIONS, "aten.cat", "aten.slice.Tensor", "aten.index.Tensor")
def sink_permutes(op: Op, b: Builder) -> Value | None:
    images = op.args[0] if op.name == "aten.cat" else [x for x in op.operands if x.is_tensor]
    sources = [source for x in images if (source := _channels_last(x))]
    if not sources or not op.result.is_tensor:
        return None
    name, rank, result = op.name.removeprefix("aten."), sources[0].rank, op.result.type
    if op.name in _REDUCTIONS:
        return _reduce(op, b, sources[0])
    if op.name in _RESHAPES:
        drops_values = op.name == "aten.select.int" and images[0].shape[op.args[1]] != 1
        if drops_values or len(result.shape) < 3 or result.shape[:2] != images[0].shape[:2]:
            return None
        return tensors.channels_first(b, tensors.view(b, sources[0], *_moved(result).shape))
    if op.name == "aten.index.Tensor":
        return _take(op, b, sources[0]) if rank == 4 and _channels_last(op.operands[0]) else None
    if any(source.rank != len(result.shape) for source in sources):
        return None
    # A sequence that was only transposed looks the same, and must not cause the transposing of others.
    if rank != 4 and any(not _channels_last(x) and _varying(x.shape) > 1 for x in images):
        return None
    # Its permutation is its own inverse, so among vectors alone it would pass back and forth for ever.
    if rank != 4 and all(_varying(source.shape) <= 1 for source in sources):
        return None

    def moved(x: Value) -> Value:
        return _channels_last(x) or tensors.channels_last(b, tensors.with_rank(b, x, rank)) if x.rank else x

    if op.name in ELEMENTWISE:
        operands: list[object] = [moved(x) if x.is_tensor else x for x in op.operands]
    else:
        first = [moved(x) for x in images] if op.name == "aten.cat" else sources[0]
        operands = [first, _axis(op.args[1], rank), *op.operands[2:]]
    return tensors.channels_first(b, b.aten(name, *operands, result=_moved(result)))


def _take(op: Op, b: Builder, source: Value) -> Value | None:
    """Sink a permute below a gather of lines or columns of an image, as in resizing."""
    if op.result.rank != 4 or [axis for axis, index in enumerate(op.args[1]) if index] not in ([2], [3]):
        return None
    indices = op.operands[1].op
    assert indices is not None
    moved = b.create("torch.prim.ListConstruct", indices.operands[1:], [str(op.operands[1].raw.type)])[0]
    return tensors.channels_first(b, b.aten("index.Tensor", source, moved, result=_moved(op.result.type)))


def _reduce(op: Op, b: Builder, source: Value) -> Value | None:
    """Sink a permute below a reduction over the whole image, or over the channels with their axis kept."""
    axes, keeps, rank = op.args[1], op.args[2], source.rank
    if not axes or not (keeps or sorted(axis % rank for axis in axes) == list(range(2, rank))):
        return None
    kind = _moved(op.result.type) if keeps else op.result.type
    name, axes = op.name.removeprefix("aten."), [_axis(axis, rank) for axis in axes]
    reduced = b.aten(name, source, axes, *op.operands[2:], result=kind)
    return tensors.channels_first(b, reduced) if keeps else reduced


def _channels_last(x: Value) -> Value | None:
    op, rank = x.made_by("aten.permute"), x.rank
    if op is None or rank < 3 or [axis % rank for axis in op.args[1]] != [0, rank - 1, *range(1, rank - 1)]:
        return None
    return op.operands[0]


def _moved(kind: TensorType) -> TensorType:
    batch, channels, *image = kind.shape
    return kind.shaped(batch, *image, channels)


def _axis(axis: int, rank: int) -> int:
    return [0, rank - 1, *range(1, rank - 1)][axis]


def _varying(shape: Shape) -> int:
    return sum(size != 1 for size in shape)
