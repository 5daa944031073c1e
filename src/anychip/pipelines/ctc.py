"""A CTC model on a recording of any length: in chunks that overlap, as in transformers' pipeline."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from anychip.artifact import Artifact
from anychip.checkpoints.folder_settings import require_steps
from anychip.core import sizes
from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.pipelines.transcripts import Span, Transcript
from anychip.preprocessing.ctc import Run
from anychip.runtime.model import Model
from anychip.support.options import real

_CHUNK = 30  # seconds. Attention's work grows with the square of a chunk
_SHORTEST = 0.1  # seconds, to which a shorter chunk is padded so that the convolutions have a frame
_PAUSE, _MAX_SEGMENT = 0.5, 7  # seconds: between words that end a segment, and of a segment


@dataclass(frozen=True)
class CtcOptions:
    return_timestamps: Annotated[Any, Meta(description='true, false, "word" or "char"')] = False
    chunk_length_s: Annotated[float, real(0, 1e6)] | None = None  # 0 for the whole recording at once
    stride_length_s: Annotated[float, real(0, 1e6)] | None = None

    def __post_init__(self) -> None:
        if self.return_timestamps not in (True, False, "word", "char"):
            raise InputError(f'return_timestamps is true, false, "word" or "char", not {self.return_timestamps!r:.60}.')


class CtcTranscriber:
    """The transcriber of one model."""

    @staticmethod
    def suits(artifact: Artifact) -> bool:
        return artifact.manifest.metadata.ctc is not None

    def __init__(self, model: Model):
        require_steps(model.artifact)
        metadata, signature = model.artifact.manifest.metadata, model.artifact.forward().signature
        assert metadata.ctc is not None and metadata.waveform is not None
        self._model, self._vocabulary, self._waveform = model, metadata.ctc, metadata.waveform
        self.rate = metadata.waveform.rate
        (length,) = (spec.shape[1] for spec in signature.inputs if spec.name == "input_values")
        longest = {symbol.name: symbol.max_size or 1 << 40 for symbol in signature.symbols}
        self._chunk = min(_CHUNK * self.rate, sizes.evaluate(length, longest)) // metadata.ctc.frame

    def transcribe(self, samples: Array, options: CtcOptions) -> Iterator[Transcript]:
        """Only the last piece has the text, since a word may span two chunks."""
        classes: list[int] = []
        for chunk, frames in self._chunks(samples, options):
            values = self._waveform.apply(chunk)
            values = np.pad(values, (0, max(int(_SHORTEST * self.rate) - len(values), 0)))
            classes += (
                np.asarray(self._model.run({"input_values": values[None]})["logits"])[0, frames].argmax(1).tolist()
            )
            yield Transcript()
        words, characters = self._spans(self._vocabulary.words(classes)), self._vocabulary.characters(classes)
        yield Transcript(self._vocabulary.text(classes), None, _segments(words), words, self._spans(characters))

    def _chunks(self, samples: Array, options: CtcOptions) -> Iterator[tuple[Array, slice]]:
        """Each chunk, with those of its frames that count. The stride at either end is only their context."""
        frame, seconds = self._vocabulary.frame, options.chunk_length_s
        length = self._chunk if seconds is None else round(seconds * self.rate / frame)
        stride = round(length / 6 if options.stride_length_s is None else options.stride_length_s * self.rate / frame)
        if seconds == 0:
            length, stride = len(samples) + 1, 0
        if length <= 2 * stride:
            raise InputError("chunk_length_s must be more than twice stride_length_s.")
        for start in range(0, len(samples), (length - 2 * stride) * frame):
            is_last = (end := start + length * frame) >= len(samples)
            yield samples[start:end], slice(stride if start else 0, None if is_last else length - stride)
            if is_last:
                break

    def _spans(self, runs: Iterable[Run]) -> list[Span]:
        frame = self._vocabulary.frame
        return [Span(run.text, run.start * frame / self.rate, run.end * frame / self.rate) for run in runs]


def _segments(words: list[Span]) -> list[Span]:
    """The words in groups that suit subtitles."""
    segments: list[Span] = []
    for word in words:
        if segments and word.start - (last := segments[-1]).end < _PAUSE and word.end - last.start <= _MAX_SEGMENT:
            segments[-1] = Span(f"{last.text} {word.text}", last.start, word.end)
        else:
            segments.append(word)
    return segments
