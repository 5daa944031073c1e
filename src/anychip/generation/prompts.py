"""Turn what a user gives as a prompt into tokens, and into the inputs of an encoder. Its forms are vLLM's."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from anychip.artifact import Artifact
from anychip.core.dtypes import Array
from anychip.core.paging import PAGE
from anychip.core.records import replace
from anychip.errors import InputError
from anychip.generation import whisper
from anychip.generation.config import GenerationConfig
from anychip.generation.detokenizer import Vocabulary
from anychip.generation.images import ImageReader
from anychip.generation.sampling_params import check_tokens
from anychip.generation.sequence import Embedded, digest_of
from anychip.preprocessing import audio
from anychip.preprocessing.image_parts import open_image
from anychip.runtime.interop.arguments import Arguments
from anychip.runtime.stepper import Stepper

_TEXTS, _DATA, _DECODER = ("prompt", "prompt_token_ids"), "multi_modal_data", "decoder_prompt"


@dataclass(frozen=True)
class Prompt:
    """What the decoder starts from."""

    tokens: list[int]
    size: int  # as it is reported: the tokens that the user gave
    encoder: Embedded | None = None
    images: tuple[Embedded, ...] = ()
    rope_offsets: Array | None = None  # as for a `Sequence`
    # The token at `open_at` is the likeliest of the `candidates`, as a language is.
    open_at: int | None = None
    candidates: tuple[int, ...] = ()


Given = str | Sequence[int] | Mapping[str, Any] | Prompt


def _listed(images: Any) -> list[Any]:
    return list(images) if isinstance(images, list | tuple) else [] if images is None else [images]


class PromptReader:
    """The reader of one model's prompts. `pages` are those of each group of its cache."""

    def __init__(
        self, artifact: Artifact, stepper: Stepper, vocabulary: Vocabulary, config: GenerationConfig,
        max_length: int, pages: list[int], images: ImageReader,
    ):  # fmt: skip
        self._artifact, self._vocabulary, self._config, self._images = artifact, vocabulary, config, images
        self._stepper: Stepper = weakref.proxy(stepper)  # closing the model frees it
        self._max_length, last = max_length, stepper.layout.groups[-1]
        self.max_encoded = (last.window or min(pages[-1] * PAGE, max_length)) if last.kind == "cross" else 0

    def read(self, given: Given, speech: Mapping[str, Any], answered: bool = True) -> Prompt:
        """`speech` has the request's language and task. Unless it is to be `answered`, it may fill the context."""
        if isinstance(given, Prompt) and not speech:
            return given
        parts = dict(given) if isinstance(given, Mapping) else {"prompt": given}
        known = (*_TEXTS, _DATA, *[_DECODER] * bool(self.max_encoded))
        if unknown := [name for name in parts if name not in known]:
            raise InputError(f"A prompt has no {unknown[0]!r:.60}. This model takes {', '.join(known)}.")
        texts, data = [parts[name] for name in _TEXTS if parts.get(name) is not None], parts.get(_DATA) or {}
        if len(texts) > 1 or not isinstance(data, Mapping):
            raise InputError(f"A prompt has either {' or '.join(_TEXTS)}, and its {_DATA} is a dict.")
        if speech and not whisper.is_whisper(self._config.settings):
            raise InputError(f"{next(iter(speech))} is an option for Whisper's models alone.")
        text = texts[0] if texts else None
        if self.max_encoded:
            prompt = self._for_encoder(text, data, parts.get(_DECODER), speech)
        elif others := [kind for kind in data if kind != "image"]:
            raise InputError(f"This model takes no {others[0]!s:.60}.")
        elif images := _listed(data.get("image")):
            prompt = self.with_images(text if isinstance(text, str) else self._ids(text), images, special=True)
        else:
            tokens = self._tokens(text, self._max_length)
            prompt = Prompt(tokens, len(tokens), images=self._images.for_text(tokens, self._vocabulary.id_of))
        if not prompt.tokens:
            raise InputError("The prompt is empty, and this model has no token to start from.")
        if len(prompt.tokens) + answered > self._max_length:
            raise self._too_long(len(prompt.tokens))
        return prompt

    def with_images(self, text: str | list[int], images: list[Any], special: bool) -> Prompt:
        embed = partial(Stepper.embed, self._stepper)
        tokens, embedded, offsets = self._images.read(text, images, self.encode, special, self._max_length, embed)
        if len(tokens) >= self._max_length:
            raise self._too_long(len(tokens))
        return Prompt(self._ids(tokens), len(tokens), images=embedded, rope_offsets=offsets)

    def _ids(self, tokens: Any) -> list[int]:
        """The token that stands for an image may lie beyond the vocabulary."""
        own, ids = getattr(self._images.settings, "token_id", None), check_tokens("the prompt", tokens, 2**31)
        check_tokens("the prompt", [token for token in ids if token != own], self._stepper.vocabulary)
        return ids

    def encode(self, text: str, special: bool, limit: int | None = None) -> list[int]:
        if self._vocabulary.exceeds(text, limit := limit or self._max_length):
            raise self._too_long(f"over {limit}")
        return self._vocabulary.encode(text, special)

    def _tokens(self, text: Any, limit: int, special: bool = True, vocabulary: int | None = None) -> list[int]:
        tokens = self.encode(text, special, limit) if isinstance(text, str) else text
        return check_tokens("the prompt", tokens, vocabulary or self._stepper.vocabulary)

    def _too_long(self, count: object) -> InputError:
        if self.max_encoded:
            return InputError(
                f"The prompt has {count} tokens. The encoder takes {self.max_encoded}, and the decoder"
                f" {self._max_length}, answer included. Shorten it."
            )
        return InputError(
            f"The prompt has {count} tokens, and the maximum context length is {self._max_length},"
            " answer included. Shorten it, or raise max_model_len."
        )

    def _for_encoder(self, text: Any, data: Mapping[str, Any], decoder: Any, speech: Mapping[str, Any]) -> Prompt:
        """If the encoder takes no text, a text is the decoder's."""
        assert self._stepper.encoder is not None
        arguments = Arguments(signature := self._stepper.encoder.signature)
        name, size = signature.inputs[0].name, 0
        kind = {"input_ids": None, "pixel_values": "image"}.get(name, "audio")
        if [*data] != [kind] * bool(kind) or (kind and text is not None and decoder is not None):
            form = f'{{"{_DATA}": {{"{kind}": ...}}}}' if kind else "a text or token ids"
            raise InputError(f"This model's prompt is {form}.")
        if kind is None:  # its vocabulary may be another than the decoder's, and it checks the ids itself
            values = np.array(self._tokens(text, self.max_encoded, vocabulary=2**31), np.int64)
            if not (size := len(values)):
                raise InputError("The prompt is empty.")
            if size > self.max_encoded:
                raise self._too_long(size)
        else:
            values, decoder = self._features(kind, data[kind]), text if decoder is None else decoder
        (array,) = arguments.complete(arguments.by_name({name: values[None]}))
        digest = digest_of(repr(array.shape).encode(), array.tobytes())
        encoder = Embedded(digest, partial(self._embed, {name: array.copy()}))
        start = self._start(decoder, speech)
        return replace(start, size=size or len(start.tokens), encoder=encoder)

    def _embed(self, inputs: Mapping[str, Array]) -> Array:
        if len(embeddings := self._stepper.embed(inputs)) > self.max_encoded:
            raise self._too_long(len(embeddings))
        return embeddings

    def _features(self, kind: str, given: Any) -> Array:
        metadata = self._artifact.manifest.metadata
        if kind == "audio":
            return audio.features(given, metadata.audio)
        metadata.text.require("images")
        if metadata.image is None:
            raise InputError("This model has no image processor. Compile a folder that has one.")
        with ExitStack() as until:
            return metadata.image.apply(open_image(given, self._images.max_pixels, until))

    def _start(self, given: Any, speech: Mapping[str, Any]) -> Prompt:
        settings = self._config.settings
        first = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
        tokens = [] if given is None else self._tokens(given, self._max_length, special=False)
        if whisper.is_whisper(settings):
            generation = self._artifact.manifest.generation
            assert generation is not None
            tokens, candidates = (
                (tokens, ()) if tokens else whisper.opening({**settings, **speech}, generation.languages)
            )
            return Prompt(tokens, 0, open_at=1 if candidates else None, candidates=candidates)
        if first is None and not tokens:
            raise InputError("The model's generation config has no decoder_start_token_id. Give a decoder_prompt.")
        if first is not None and tokens[:1] != [first]:
            tokens = check_tokens("decoder_start_token_id", [first], self._stepper.vocabulary) + tokens
        return Prompt(tokens, 0)
