"""Labels or an embedding of an image."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice

import numpy as np

from anychip.artifact import Artifact
from anychip.checkpoints.folder_settings import require_steps
from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.pipelines.inputs import NEEDS_FOLDER, Inputs, Prompted
from anychip.pipelines.scores import Scorer
from anychip.pipelines.task import Answer, Item, Loaded, Task
from anychip.preprocessing.batches import size_range

_MAX_IMAGES, _MAX_VALUES = 32, 1 << 22  # in one call


def image_inputs(artifact: Artifact, image: object) -> dict[str, Array]:
    """The model's inputs for one image."""
    require_steps(artifact)
    signature, metadata = artifact.forward().signature, artifact.manifest.metadata
    metadata.text.require("images")
    spec = next((spec for spec in signature.inputs if spec.name == "pixel_values"), None)
    if metadata.image is None or spec is None:
        raise InputError(f"This model has no image processor. {NEEDS_FOLDER}")
    pixels = metadata.image.apply(image)
    if any(isinstance(a, int) and a != b for a, b in zip(spec.shape[1:], pixels.shape, strict=False)):
        shape = "x".join(map(str, pixels.shape))
        raise InputError(
            f"This model takes {spec}, but its image processor gives {shape}."
            f" Compile it with --shape pixel_values:1..x{shape}."
        )
    return {spec.name: np.stack([pixels] * max(size_range(signature, spec.name, 0)[0], 1))}


def first_row(outputs: Mapping[str, Array]) -> dict[str, Array]:
    return {name: np.asarray(array)[:1] if array.ndim else array for name, array in outputs.items()}


class ImageTask(Task):
    """An image, with a text if the model reads both."""

    Options = Prompted

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        self._inputs = Inputs(self.artifact)

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        return "image" in given and "audio" not in given

    def answers(self, items: Sequence[Item], options: Prompted) -> Iterator[tuple[int, Answer]]:
        if items and items[0].text is None and options != Prompted():
            raise InputError("Give a text for the prompt to go before.")
        found = self._with_texts(items, options) if items and items[0].text is not None else self._batched(items)
        for number, outputs in enumerate(found):
            yield number, {**self._read(outputs), "outputs": outputs}

    def _with_texts(self, items: Sequence[Item], options: Prompted) -> Iterator[dict[str, Array]]:
        for item in items:
            inputs = image_inputs(self.artifact, item.image)
            inputs |= self._inputs.of_text(item.text, item.pair, self._inputs.prompt(options))[0]
            yield first_row(self.loaded.model.run(inputs))

    def _batched(self, items: Sequence[Item]) -> Iterator[dict[str, Array]]:
        """Each image's outputs. Neighbours of one size share a call, if every output has a row for each."""
        signature = self.artifact.forward().signature
        images = (image_inputs(self.artifact, item.image)["pixel_values"][0] for item in items)
        for shape, alike in groupby(images, np.shape):
            min_rows, max_rows = size_range(signature, "pixel_values", 0)
            (batch,) = (spec.shape[:1] for spec in signature.inputs if spec.name == "pixel_values")
            count = min(max_rows, _MAX_IMAGES, max(_MAX_VALUES // math.prod(shape), 1))
            count = count if all(spec.shape[:1] == batch for spec in signature.outputs) else 1
            while group := list(islice(alike, count)):
                found = self.loaded.model.run({"pixel_values": np.stack(group + group[:1] * (min_rows - len(group)))})
                for row in range(len(group)):
                    yield {name: np.array(x[row : row + 1]) if x.ndim else x for name, x in found.items()}

    def _read(self, outputs: dict[str, Array]) -> Answer:
        if "logits" in outputs:
            classifies = self.artifact.manifest.metadata.head.task == "classify"
            return {"labels": Scorer(self.artifact).best(outputs["logits"][0], self.top)} if classifies else {}
        name = next((name for name in ("image_embeds", "pooler_output") if name in outputs), None)
        if name is None or "logits_per_image" in outputs:
            return {}
        return {"embedding": outputs[name][0].astype(np.float32).reshape(-1)}
