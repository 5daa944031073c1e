"""A text or an image, as a model's inputs."""

from typing import Any

import numpy as np

from anychip import sizes
from anychip.artifact import Artifact
from anychip.artifact.artifact import TOKENIZER
from anychip.artifact.tokenizer import check_text, read_tokenizer
from anychip.dtypes import Array
from anychip.errors import InputError
from anychip.images import ImageSteps, read_image
from anychip.progress import log
from anychip.tasks.notes import noted

_NEEDS = "Compile it from a Hugging Face id or a folder that has one, or give arrays."


class Inputs:
    def __init__(self, artifact: Artifact):
        signature = artifact.manifest.program.signature
        self._artifact, self._specs = artifact, {spec.name: spec for spec in signature.inputs}
        self._least = {symbol.name: symbol.least for symbol in signature.symbols}
        self._steps, self._tokenizer = noted(artifact, "image", ImageSteps), None
        if TOKENIZER in artifact.sections and "input_ids" in self._specs:
            length = self._specs["input_ids"].shape[-1]
            most = sizes.evaluate(length, {symbol.name: symbol.most or 1 << 30 for symbol in signature.symbols})
            self._longest = min(most, *(noted(artifact, name, int) or most for name in ("longest", "truncate")))
            self._tokenizer = read_tokenizer(artifact)
            self._tokenizer.enable_truncation(self._longest)
            if "attention_mask" in self._specs:
                self._tokenizer.enable_padding(length=sizes.evaluate(length, self._least))

    def prepare(self, text: str | None, pair: str | None, image: Any) -> tuple[dict[str, Array], Any]:
        """The inputs by name, and the text's `tokenizers.Encoding`."""
        if text is None and (image is None or pair is not None):
            raise InputError("Give a text or an image.")
        rows, encoding = dict[str, Any](), None
        if text is not None:
            encoding = self._encode(text, pair)
            rows = {"input_ids": encoding.ids, "attention_mask": encoding.attention_mask}
            rows |= {"token_type_ids": encoding.type_ids} if noted(self._artifact, "token_types", bool) else {}
        if image is not None:
            if self._steps is None or "pixel_values" not in self._specs:
                raise InputError(f"{self._artifact} has no image processor. {_NEEDS}")
            spec = self._specs["pixel_values"]
            rows[spec.name] = pixels = self._steps.apply(read_image(image))
            if any(isinstance(a, int) and a != b for a, b in zip(spec.shape[1:], pixels.shape, strict=False)):
                shape = "x".join(map(str, pixels.shape))
                raise InputError(
                    f"{self._artifact} takes {spec}, but its image processor gives {shape}."
                    f" Compile it with --shape pixel_values:1..x{shape}."
                )
        batches = {name: sizes.evaluate(self._specs[name].shape[0], self._least) for name in rows.keys() & self._specs}
        return {name: np.stack([rows[name]] * max(batch, 1)) for name, batch in batches.items()}, encoding

    def _encode(self, text: str, pair: str | None) -> Any:
        if self._tokenizer is None:
            raise InputError(f"{self._artifact} has no tokenizer. {_NEEDS}")
        encoding = self._tokenizer.encode(check_text(text), None if pair is None else check_text(pair))
        if encoding.overflowing:
            log.warning("The text is cut to the %d tokens that the model takes.", self._longest)
        if not any(encoding.attention_mask):
            raise InputError("The text has no tokens.")
        return encoding
