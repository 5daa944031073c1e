"""The objects in a photo as boxes, or its parts as masks. Both are in the pixels of the upright photo."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from anychip.artifact import Artifact
from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.pipelines import pictures
from anychip.pipelines.images import first_row, image_inputs
from anychip.pipelines.scores import Scorer
from anychip.pipelines.task import Answer, Item, Task
from anychip.preprocessing.images import read_image
from anychip.support.options import Flag, real

_Share = Annotated[float, real(0, 1)]
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class DetectionOptions:
    threshold: _Share = 0.5
    picture: Flag = False


@dataclass(frozen=True)
class SegmentationOptions:
    subtask: Annotated[Literal["semantic", "panoptic"], Meta(description='"semantic" or "panoptic"')] | None = None
    threshold: _Share = 0.9
    mask_threshold: _Share = 0.5
    overlap_mask_area_threshold: _Share = 0.5
    picture: Flag = False


class _RegionTask(Task):
    def answers(self, items: Sequence[Item], options: Any) -> Iterator[tuple[int, Answer]]:
        for number, item in enumerate(items):
            photo = read_image(item.image)
            outputs = first_row(self.loaded.model.run(image_inputs(self.artifact, photo)))
            rows = {name: array[0] for name, array in outputs.items() if array.ndim}
            yield number, {**self._read(rows, photo, options), "outputs": outputs}

    @abstractmethod
    def _read(self, outputs: dict[str, Array], photo: Any, options: Any) -> Answer: ...


class DetectionTask(_RegionTask):
    """Object detection."""

    Options = DetectionOptions

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        return artifact.manifest.metadata.detector is not None and given.isdisjoint(("text", "audio"))

    def _read(self, outputs: dict[str, Array], photo: Any, options: DetectionOptions) -> Answer:
        detector, label = self.artifact.manifest.metadata.detector, Scorer(self.artifact).label
        assert detector is not None
        boxes = [
            {
                "score": box.score,
                "label": label(box.label),
                "box": dict(zip(_CORNERS, map(int, box.corners), strict=True)),
            }
            for box in detector.boxes(outputs, photo.size[::-1], options.threshold)
        ]
        return {"boxes": boxes, **({"picture": pictures.with_boxes(photo, boxes)} if options.picture else {})}


class SegmentationTask(_RegionTask):
    """Image segmentation. It is panoptic by default, if the model can tell objects apart."""

    Options = SegmentationOptions

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        return artifact.manifest.metadata.segmenter is not None and given.isdisjoint(("text", "audio"))

    def _read(self, outputs: dict[str, Array], photo: Any, options: SegmentationOptions) -> Answer:
        from PIL import Image

        segmenter, label = self.artifact.manifest.metadata.segmenter, Scorer(self.artifact).label
        assert segmenter is not None
        if segmenter.masks and options.subtask != "semantic":
            limits = options.threshold, options.mask_threshold, options.overlap_mask_area_threshold
            found = segmenter.panoptic(outputs, photo.size[::-1], *limits)
        elif options.subtask == "panoptic":
            raise InputError('This model gives a class for each pixel, so its only subtask is "semantic".')
        else:
            found = segmenter.semantic(outputs, photo.size[::-1])
        masks = [
            {"score": mask.score, "label": label(mask.label), "mask": Image.fromarray(mask.pixels * np.uint8(255))}
            for mask in found
        ]
        return {"masks": masks, **({"picture": pictures.with_masks(photo, masks)} if options.picture else {})}
