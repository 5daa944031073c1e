"""Run a model on many texts, in as few calls as suit it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.pipelines.inputs import Inputs
from anychip.preprocessing import packing
from anychip.preprocessing.tokenizer import Tokens
from anychip.runtime.model import Model


@dataclass(frozen=True)
class Encoded:
    """A text, and the model's outputs for it. Those have a batch axis of one, and may have padding."""

    tokens: Tokens
    outputs: Mapping[str, Array]
    places: slice  # of the tokens, in their row

    def by_token(self, name: str) -> Array:
        return np.asarray(self.outputs[name][0, self.places])


class Encoder:
    """Texts are packed if the file has the method for that. Otherwise, those of like length are padded to one."""

    def __init__(self, model: Model, inputs: Inputs):
        self._model, self._batcher, self._packed = model, inputs.batcher, model.methods.get(packing.METHOD)
        self._packer = None
        if self._packed:
            self._packer = packing.Packer(inputs.settings, self._packed.signature, self._batcher.call_tokens)

    def run(self, texts: Sequence[Tokens], alone: bool = False) -> Iterator[dict[int, Encoded]]:
        """The texts of each call, by their numbers. A single text, or each if they go `alone`, has all the outputs."""
        if alone or len(texts) == 1:
            yield from (self._padded(texts, [number]) for number in range(len(texts)))
            return
        packs = [self._packer is not None and self._packer.takes(tokens) for tokens in texts]
        others = [number for number in range(len(texts)) if not packs[number]]
        for group in self._batcher.groups([texts[number] for number in others]):
            yield self._padded(texts, [others[n] for n in group])
        if self._packer:
            for call in self._packer.calls(texts, [number for number in range(len(texts)) if packs[number]]):
                yield self._unpacked(texts, call)

    def _padded(self, texts: Sequence[Tokens], numbers: Sequence[int]) -> dict[int, Encoded]:
        arrays, places = self._batcher.arrays([texts[number] for number in numbers])
        try:
            outputs = self._model.run(arrays).items()
        except InputError:  # BART's classifier refuses a batch whose texts have unlike numbers of end tokens
            if len(numbers) == 1:
                raise
            return {number: self._padded(texts, [number])[number] for number in numbers}
        return {
            number: Encoded(
                texts[number], {name: x[row : row + 1] if x.ndim else x for name, x in outputs}, places[row]
            )
            for row, number in enumerate(numbers)
        }

    def _unpacked(self, texts: Sequence[Tokens], call: packing.PackedCall) -> dict[int, Encoded]:
        assert self._packed is not None
        outputs, found = self._packed.run(call.arrays).items(), {}
        for n, (number, row, places) in enumerate(call.texts):
            index = slice(n, n + 1) if packing.FIRSTS in call.arrays else (slice(row, row + 1), places)
            found[number] = Encoded(texts[number], {name: x[index] for name, x in outputs}, slice(None))
        return found
