"""`anychip.Pipeline`: from a text or an image to labels or an embedding, with what the file itself holds."""

from typing import Any

import numpy as np

from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.pipelines.inputs import Inputs
from anychip.pipelines.postprocessing import Postprocessor
from anychip.runtime.model import Model


class Pipeline:
    """Preprocessing and postprocessing around a model that was compiled from a Hugging Face id or folder."""

    def __init__(self, model: Model, top: int = 5):
        if not isinstance(model, Model):
            raise InputError(f"A Pipeline takes what anychip.load returns, not a {type(model).__name__}.")
        if not isinstance(top, int) or top < 1:
            raise InputError(f"top must be a whole number from 1, not {top!r}.")
        self.model, self._inputs = model, Inputs(model.artifact)
        self._answers = Postprocessor(model.artifact, self._inputs, top)

    def __call__(
        self,
        text: str | None = None,
        pair: str | None = None,
        *,
        image: Any = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> dict[str, Any]:
        """Run the model on a text or an image.

        `image` is a path or a Pillow image. `pair` is a second text, as for a reranker.

        `prompt`, or the folder's prompt of `prompt_name`, goes before the text, in place of the folder's default.
        Gives "labels", "tokens" or "embedding", and always the model's own "outputs" for a batch of one.
        """
        if text is None and (image is None or any(each is not None for each in (pair, prompt, prompt_name))):
            raise InputError("Give a text or an image.")
        inputs, read = dict[str, Array](), None
        if text is not None:
            inputs, read = self._inputs.of_text(text, pair, self._inputs.settings.prompt(prompt, prompt_name))
        if image is not None:
            inputs |= self._inputs.of_image(image)
        outputs = {
            name: np.asarray(array)[:1] if array.ndim else array for name, array in self.model.run(inputs).items()
        }
        return {**self._answers.read(outputs, read), "outputs": outputs}
