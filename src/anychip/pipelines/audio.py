"""The text, or the labels, of a recording."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np

from anychip.artifact import Artifact
from anychip.checkpoints.folder_settings import require_steps
from anychip.errors import InputError
from anychip.pipelines.ctc import CtcOptions, CtcTranscriber
from anychip.pipelines.inputs import NEEDS_FOLDER
from anychip.pipelines.scores import Scorer
from anychip.pipelines.task import Answer, Item, Loaded, Task
from anychip.pipelines.transcripts import Span, Transcript
from anychip.pipelines.whisper import WhisperOptions, WhisperTranscriber
from anychip.preprocessing.recordings import read_audio

_TOGETHER = 8  # recordings of a list that are decoded and held at once, and share the model's steps


def _only_audio(given: frozenset[str]) -> bool:
    return "audio" in given and given.isdisjoint(("text", "image"))


def _chunks(spans: list[Span]) -> list[Answer]:
    return [{"text": span.text, "timestamp": (span.start, span.end)} for span in spans]


class WhisperTask(Task):
    """Speech to text with Whisper."""

    Options, generates = WhisperOptions, True

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        self._transcriber = WhisperTranscriber(loaded.llm)

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        return _only_audio(given) and WhisperTranscriber.suits(artifact)

    def answers(self, items: Sequence[Item], options: WhisperOptions) -> Iterator[tuple[int, Answer]]:
        abandoned = Event()

        def answer(item: Item) -> Answer:
            pieces = []
            for piece in self._transcriber.transcribe(read_audio(item.audio, self._transcriber.rate), options):
                pieces.append(piece)
                if abandoned.is_set():  # by an error, or by Ctrl-C
                    break
            whole = Transcript.joined(pieces)
            chunks = {"chunks": _chunks(whole.segments)} if options.return_timestamps else {}
            return {"text": whole.text, **chunks, "language": whole.language}

        with ThreadPoolExecutor(_TOGETHER) as threads:
            try:
                yield from enumerate(threads.map(answer, items))
            finally:
                abandoned.set()


class CtcTask(Task):
    """Speech to text with a model such as wav2vec2."""

    Options = CtcOptions

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        self._transcriber = CtcTranscriber(loaded.model)

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        return _only_audio(given) and CtcTranscriber.suits(artifact)

    def answers(self, items: Sequence[Item], options: CtcOptions) -> Iterator[tuple[int, Answer]]:
        for number, item in enumerate(items):
            samples = read_audio(item.audio, self._transcriber.rate)
            whole = Transcript.joined(self._transcriber.transcribe(samples, options))
            spans = whole.characters if options.return_timestamps == "char" else whole.words
            yield number, {"text": whole.text, **({"chunks": _chunks(spans)} if options.return_timestamps else {})}


class AudioTask(Task):
    """A recording's labels, or the outputs of a model that has none."""

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        require_steps(self.artifact)
        metadata = self.artifact.manifest.metadata
        metadata.text.require("audio")
        if (extractor := metadata.waveform or metadata.audio) is None:
            raise InputError(f"This model has no feature extractor. {NEEDS_FOLDER}")
        if any(spec.name == "decoder_input_ids" for spec in self.artifact.forward().signature.inputs):
            self.artifact.step()  # which says why it cannot generate
            raise InputError("This model's generation config is not Whisper's. Generate with anychip.LLM.")
        self._extractor, self._name = extractor, "input_values" if metadata.waveform else "input_features"

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        return _only_audio(given)

    def answers(self, items: Sequence[Item], options: object) -> Iterator[tuple[int, Answer]]:
        classifies = self.artifact.manifest.metadata.head.task == "classify"
        for number, item in enumerate(items):
            values = self._extractor.apply(read_audio(item.audio, self._extractor.rate))
            outputs = {name: np.asarray(x) for name, x in self.loaded.model.run({self._name: values[None]}).items()}
            labels = {"labels": Scorer(self.artifact).best(outputs["logits"][0], self.top)} if classifies else {}
            yield number, {**labels, "outputs": outputs}
