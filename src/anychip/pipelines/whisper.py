"""Whisper on a recording of any length, as in transformers' long-form generation.

Each window of 30 seconds starts where the last whole segment of the one before ended.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from msgspec import Meta

from anychip.artifact import Artifact
from anychip.checkpoints.folder_settings import require_steps
from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.generation import whisper
from anychip.generation.sampling_params import MAX_BEAMS
from anychip.pipelines.inputs import NEEDS_FOLDER
from anychip.pipelines.transcripts import Span, Transcript
from anychip.support.options import real, whole

if TYPE_CHECKING:
    from anychip.generation import LLM

_BEAMS = 5  # as in transformers' pipeline, for a generation config that does not say
_STRIDE = 2  # frames of the spectrogram from one timestamp to the next
_MAX_PROMPT = 8192  # characters at a prompt's end, which are more than the tokens that are kept
_Name = Annotated[str, Meta(description="a name")]


@dataclass(frozen=True)
class WhisperOptions:
    return_timestamps: Annotated[bool, Meta(description="true or false: Whisper times segments, not words")] = False
    language: _Name | None = None
    task: _Name | None = None
    prompt: Annotated[str, Meta(description="a text")] | None = None
    num_beams: Annotated[int, whole(1, MAX_BEAMS)] | None = None
    temperature: Annotated[float, real(0, 2)] | None = None
    seed: Annotated[int, Meta(description="a whole number")] | None = None
    sampling: dict[str, Any] | None = None  # more of `LLM.generate`'s options, which the server passes on


class WhisperTranscriber:
    """The transcriber of one model."""

    @staticmethod
    def suits(artifact: Artifact) -> bool:
        generation = artifact.manifest.generation
        return generation is not None and whisper.is_whisper(generation.defaults)

    def __init__(self, llm: "LLM"):
        require_steps(llm.artifact)
        metadata, generation = llm.artifact.manifest.metadata, llm.artifact.manifest.generation
        metadata.text.require("audio")
        if metadata.audio is None or generation is None or llm.vocabulary.tokenizer is None:
            raise InputError(f"This model has no feature extractor, or no tokenizer. {NEEDS_FOLDER}")
        self._llm, self._mel, self.rate, self._languages = (
            llm,
            metadata.audio,
            metadata.audio.rate,
            generation.languages,
        )
        self._settings = llm.generation_config
        self._codes = {token: name.strip("<|>") for name, token in self._settings.get("lang_to_id", {}).items()}
        self.is_multilingual = bool(self._codes) and self._settings.get("is_multilingual") is not False
        self._first_time = self._settings.get("no_timestamps_token_id", 2**31) + 1

    def transcribe(self, samples: Array, options: WhisperOptions) -> Iterator[Transcript]:
        """A piece after each window, so that the caller can show it or stop."""
        timed = options.return_timestamps or len(samples) > self._mel.samples
        timed = timed or bool(self._settings.get("return_timestamps"))
        speech = {name: value for name in ("language", "task") if (value := getattr(options, name)) is not None}
        opening, candidates = whisper.opening({**self._settings, **speech, "return_timestamps": timed}, self._languages)
        before, sampling = self._context(options.prompt), self._sampling(options) | {"return_timestamps": timed}
        spectrogram, width = self._mel.spectrogram(samples), self._mel.samples // self._mel.hop
        seek, heard = 0, len(samples) // self._mel.hop
        while seek < heard:
            window = spectrogram[:, seek : seek + width]
            audio = {"multi_modal_data": {"audio": np.pad(window, [(0, 0), (0, width - window.shape[1])])}}
            if candidates and not seek:
                opening[1] = self._language(audio, sampling | speech)
            (answer,) = self._llm.generate(audio | {"decoder_prompt": before + opening}, **sampling)
            tokens = answer.token_ids[: len(answer.token_ids) - (answer.finish_reason == "stop")]
            logprob = float(np.mean([each.logprob for each in answer.logprobs or ()]))
            pieces, done = self._whole_segments(tokens)
            segments = [self._span(piece, seek, min(seek + width, heard), logprob) for piece in pieces]
            language = next((self._codes[token] for token in opening if token in self._codes), "en")
            yield Transcript("".join(each.text for each in segments), language, segments)
            seek += done or width

    def _sampling(self, options: WhisperOptions) -> dict[str, Any]:
        samples = options.temperature if options.temperature is not None else self._settings.get("do_sample")
        beams = options.num_beams or (1 if samples else self._settings.get("num_beams", _BEAMS))
        chosen = {"num_beams": beams, "temperature": options.temperature, "seed": options.seed, "logprobs": 0}
        return chosen | (options.sampling or {})

    def _context(self, prompt: str | None) -> list[int]:
        """A prompt's tokens, as the text that was said before. They take up to half of the decoder's room."""
        if not prompt or not prompt.strip():
            return []
        vocabulary = self._llm.vocabulary
        start = self._settings.get("prev_sot_token_id", vocabulary.id_of("<|startofprev|>"))
        tokens = vocabulary.encode(" " + prompt[-_MAX_PROMPT:].strip(), special=False)
        if start is None:
            raise InputError("This model has no token that starts a prompt, so it takes none.")
        assert vocabulary.tokenizer is not None
        if any(token in vocabulary.tokenizer.special_tokens or token >= self._first_time for token in tokens):
            raise InputError("A prompt must not have the model's special tokens in it.")
        return [start, *tokens[-max(self._llm.max_model_len // 2 - 1, 1) :]]

    def _language(self, audio: dict[str, Any], sampling: dict[str, Any]) -> int:
        """The token of the likeliest language. The encoder's result stays in the cache for the window's own request."""
        shared = {name: sampling[name] for name in ("task", "cache_salt", "lora") if name in sampling}
        (answer,) = self._llm.generate(audio, max_tokens=1, num_beams=1, **shared)
        assert answer.language_id is not None
        return answer.language_id

    def _whole_segments(self, tokens: list[int]) -> tuple[list[list[int]], int | None]:
        """A window's segments, and the frames that they cover if the window's end has cut off another."""
        is_time = [token >= self._first_time for token in tokens]
        cuts = [n for n in range(1, len(tokens)) if is_time[n - 1] and is_time[n]]
        is_whole = not cuts or is_time[-2:] == [False, True]
        pieces = [tokens[start:end] for start, end in pairwise([0, *cuts, *[len(tokens)] * is_whole]) if start < end]
        return pieces, None if is_whole else (pieces[-1][-1] - self._first_time) * _STRIDE

    def _span(self, tokens: list[int], seek: int, end: int, logprob: float) -> Span:
        """A segment of the window that has these frames. Where it lacks a timestamp, it goes to the window's edge."""
        first, last = (seek + (token - self._first_time) * _STRIDE for token in (tokens[0], tokens[-1]))
        start = max(first, seek)
        frames = start, last if last > start else max(end, start)
        text = self._llm.vocabulary.decode([token for token in tokens if token < self._first_time])
        start_time, end_time = (round(frame * self._mel.hop / self.rate, 2) for frame in frames)
        return Span(text, start_time, end_time, tuple(tokens), logprob, seek)
