"""The outputs of a detector as boxes, and those of a segmenter as masks."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field

from anychip.core.dtypes import Array
from anychip.preprocessing.activations import sigmoid, softmax

Size = tuple[int, int]  # height and width
_Count = Annotated[int, Meta(gt=0, le=1 << 14)]


class Box(NamedTuple):
    label: int
    score: float
    corners: Array  # the least x and y, and then the greatest, in pixels


class Mask(NamedTuple):
    label: int
    score: float | None  # a class of pixels has none
    pixels: Array  # of bool


class Detector(Struct, frozen=True):
    """How a detector's queries are scored.

    With "softmax", each query has one class, and the last class means no object. With "sigmoid", the best `top_k`
    pairs of a query and a class count, or else as many as there are queries.
    """

    activation: Literal["softmax", "sigmoid"] = field(name="activation")
    top_k: _Count | None = field(name="top_k", default=None)

    def boxes(self, outputs: Mapping[str, Array], size: Size, threshold: float) -> list[Box]:
        """The boxes in one image. `outputs` have no batch axis."""
        logits, centred = (outputs[name].astype(np.float32) for name in ("logits", "pred_boxes"))
        if self.activation == "softmax":
            scores = softmax(logits)[:, :-1]
            queries, labels = np.arange(len(scores)), scores.argmax(1)
        else:
            scores, best = sigmoid(logits), np.argsort(-logits, axis=None, stable=True)[: self.top_k or len(logits)]
            queries, labels = np.divmod(best, scores.shape[1])
        centres, halves = centred[:, :2], centred[:, 2:] / 2
        corners = np.hstack([centres - halves, centres + halves]) * np.array(size[::-1] * 2, np.float32)
        found = (Box(int(n), float(scores[q, n]), corners[q]) for q, n in zip(queries, labels, strict=True))
        return [box for box in found if box.score > threshold]


class Segmenter(Struct, frozen=True):
    """A segmenter's outputs: logits for each class and pixel, or else a class and a mask for each query."""

    classes: str = field(name="classes")  # the name of an output
    masks: str | None = field(name="masks", default=None)  # that of the queries' masks
    side: _Count | None = field(name="side", default=None)  # of a square that those are resized to first

    def semantic(self, outputs: Mapping[str, Array], size: Size) -> list[Mask]:
        """A mask for each class that is the likeliest somewhere. `outputs` have no batch axis."""
        scores = outputs[self.classes].astype(np.float32)
        if self.masks:
            scores = np.tensordot(softmax(scores)[:, :-1], self._probabilities(outputs, slice(None)), (0, 0))
        winners = _argmax((_bilinear(plane, size) for plane in scores), size)
        return [Mask(int(label), None, winners == label) for label in np.flatnonzero(np.bincount(winners.ravel()))]

    def panoptic(
        self, outputs: Mapping[str, Array], size: Size, threshold: float, mask_threshold: float, overlap: float
    ) -> list[Mask]:
        """A mask for each query that is sure of its class, and wins more than `overlap` of its own area."""
        classes = softmax(outputs[self.classes].astype(np.float32))
        labels, scores = classes.argmax(1), classes.max(1)
        kept = np.flatnonzero((labels != classes.shape[1] - 1) & (scores > threshold))
        if not kept.size:
            return []
        areas = []

        def weighted(query: int, probabilities: Array) -> Array:
            plane = _bilinear(probabilities, size) * scores[query]
            areas.append(np.count_nonzero(plane >= mask_threshold))
            return np.asarray(plane)

        winners = _argmax(map(weighted, kept.tolist(), self._probabilities(outputs, kept)), size)
        won = np.bincount(winners.ravel(), minlength=len(kept))
        return [
            Mask(int(labels[query]), float(scores[query]), winners == n)
            for n, query in enumerate(kept)
            if areas[n] and won[n] / areas[n] > overlap
        ]

    def _probabilities(self, outputs: Mapping[str, Array], queries: Array | slice) -> Array:
        assert self.masks is not None
        logits = outputs[self.masks][queries].astype(np.float32)
        return sigmoid(_bilinear(logits, (self.side, self.side)) if self.side else logits)


def _bilinear(planes: Array, size: Size) -> Array:
    """Resize the last two axes as PyTorch does by default. Pillow would also smooth what it shrinks."""
    for axis, new in ((-1, size[1]), (-2, size[0])):
        old = planes.shape[axis]
        places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        before, shares = places.astype(int), (places % 1).astype(np.float32).reshape(-1, *[1] * (-1 - axis))
        steps = np.diff(planes, axis=axis, append=planes.take([-1], axis)).take(before, axis)
        steps *= shares
        planes = np.add(steps, planes.take(before, axis), out=steps)
    return planes


def _argmax(planes: Iterable[Array], size: Size) -> Array:
    """The number of the greatest plane at each pixel. For a large photo, the planes would not all fit in memory."""
    best, winners = np.full(size, -np.inf, np.float32), np.zeros(size, np.int32)
    for number, plane in enumerate(planes):
        winners[plane > best] = number
        np.maximum(best, plane, out=best)
    return winners
