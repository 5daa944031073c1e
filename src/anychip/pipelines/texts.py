"""Labels, tokens or an embedding of a text."""

from collections.abc import Iterator, Sequence

import numpy as np

from anychip.artifact import Artifact
from anychip.pipelines.inputs import Inputs, Prompted, Text
from anychip.pipelines.postprocessing import Postprocessor
from anychip.pipelines.task import Answer, Item, Loaded, Task


class TextTask(Task):
    """Texts of like length share a call."""

    Options = Prompted

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        self._inputs = Inputs(self.artifact)
        self._answers = Postprocessor(self.artifact, self._inputs, top)

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        return "text" in given and given.isdisjoint(("image", "audio"))

    def answers(self, items: Sequence[Item], options: Prompted) -> Iterator[tuple[int, Answer]]:
        prompt = self._inputs.prompt(options)
        texts = [self._inputs.of_text(item.text, item.pair, prompt)[1].tokens for item in items]
        for group in self._inputs.batcher.groups(texts):
            arrays, places = self._inputs.batcher.arrays([texts[n] for n in group])
            found = self.loaded.model.run(arrays)
            for row, number in enumerate(group):
                outputs = {name: np.asarray(x)[row : row + 1] if x.ndim else x for name, x in found.items()}
                answer = self._answers.read(outputs, Text(texts[number], places[row], prompt))
                yield number, {**answer, "outputs": outputs}
