"""Labels or an embedding of an image."""

from collections.abc import Iterator, Sequence

import numpy as np

from anychip.artifact import Artifact
from anychip.checkpoints.folder_settings import require_steps
from anychip.core import sizes
from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.pipelines.inputs import NEEDS_FOLDER, Inputs, Prompted
from anychip.pipelines.scores import Scorer
from anychip.pipelines.task import Answer, Item, Loaded, Task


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
    minimum = {symbol.name: symbol.min_size for symbol in signature.symbols}
    return {spec.name: np.stack([pixels] * max(sizes.evaluate(spec.shape[0], minimum), 1))}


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
        for number, item in enumerate(items):
            inputs = image_inputs(self.artifact, item.image)
            if item.text is not None:
                inputs |= self._inputs.of_text(item.text, item.pair, self._inputs.prompt(options))[0]
            elif options != Prompted():
                raise InputError("Give a text for the prompt to go before.")
            found = self.loaded.model.run(inputs)
            outputs = {name: np.asarray(array)[:1] if array.ndim else array for name, array in found.items()}
            yield number, {**self._read(outputs), "outputs": outputs}

    def _read(self, outputs: dict[str, Array]) -> Answer:
        if "logits" in outputs:
            classifies = self.artifact.manifest.metadata.head.task == "classify"
            return {"labels": Scorer(self.artifact).best(outputs["logits"][0], self.top)} if classifies else {}
        name = next((name for name in ("image_embeds", "pooler_output") if name in outputs), None)
        if name is None or "logits_per_image" in outputs:
            return {}
        return {"embedding": outputs[name][0].astype(np.float32).reshape(-1)}
