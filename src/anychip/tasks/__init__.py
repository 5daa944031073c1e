"""`anychip.Pipeline`: from a text or an image to labels or an embedding, with what the file itself holds."""

from typing import Any

import numpy as np

from anychip.errors import InputError
from anychip.runtime.model import Model
from anychip.tasks.answering import Answers
from anychip.tasks.preparing import Inputs


class Pipeline:
    """For a model that was compiled from a Hugging Face id or folder."""

    def __init__(self, model: Model, top: int = 5):
        if not isinstance(model, Model):
            raise InputError(f"A Pipeline takes what anychip.load returns, not a {type(model).__name__}.")
        if not isinstance(top, int) or top < 1:
            raise InputError(f"top must be a whole number from 1, not {top!r}.")
        self.model, self._inputs, self._answers = model, Inputs(model.artifact), Answers(model.artifact, top)

    def __call__(self, text: str | None = None, pair: str | None = None, *, image: Any = None) -> dict[str, Any]:
        """`image` is a path or a Pillow image. `pair` is a second text, as for a reranker.

        Gives "labels", "tokens" or "embedding", and always the model's own "outputs" for a batch of one.
        """
        inputs, encoding = self._inputs.prepare(text, pair, image)
        outputs = {
            name: np.asarray(array)[:1] if array.ndim else array for name, array in self.model.run(inputs).items()
        }
        return {**self._answers.read(outputs, encoding), "outputs": outputs}
