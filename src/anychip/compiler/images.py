"""Let a file take images, if its preprocessing, its tower and its step together give transformers' logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from anychip.artifact import Artifact
from anychip.artifact.tokenizer import read_tokenizer
from anychip.compiler.targets import calls_to_check, checked_weights, summary
from anychip.core import paging
from anychip.core.dtypes import Array, to_numpy, to_torch
from anychip.core.paging import Batch, ImageRows
from anychip.core.records import replace
from anychip.core.tolerances import difference
from anychip.errors import DeviceError
from anychip.frontend.module.copying import on_cpu, private_copy
from anychip.frontend.subject import Subject
from anychip.models.huggingface import processors, vision, vision_towers
from anychip.preprocessing.image_prompts import ImagePrompt
from anychip.preprocessing.vision import PIXELS, VisionSettings
from anychip.runtime.fixed_cache import FixedCache
from anychip.runtime.step_layout import StepLayout
from anychip.runtime.stepper import Stepper
from anychip.support.paths import without_folders
from anychip.support.progress import announce, log
from anychip.targets import devices
from anychip.weights import seeded

_ROWS = 48  # of logits, for the last tokens
_CHEAP_PIXELS = 1 << 19  # up to which the probe has a second image, and a GPU that a CPU stands in for is tried
_IN_PYTORCH = 1e-3  # the tolerance where both sides are PyTorch's, in f32


def add_images(artifact: Artifact, subject: Subject, step: Subject, strict: bool) -> Artifact:
    """Give the file its settings for images, or the reason why it takes none."""
    known, settings = vision.of(subject), artifact.manifest.generation
    assert settings is not None
    settings = replace(settings, chat_template=known.templates.get("default", settings.chat_template))
    seeing = artifact.with_manifest(generation=replace(settings, encoder=vision_towers.METHOD, vision=known.settings))
    if known.settings:
        try:
            reason = _mismatch(seeing, subject, step)
        except Exception as error:  # the model's own code may fail in any way
            log.debug("The check of images failed", exc_info=True)
            reason = f"a probe image fails ({type(error).__name__}: {summary(error)})"
        if reason is None:
            return seeing
        known.refuse(subject.name, reason, strict)
    return artifact.with_manifest(generation=replace(settings, cannot_see=without_folders(known.refusal)))


def _mismatch(artifact: Artifact, subject: Subject, step: Subject) -> str | None:
    """Words for a difference in the logits of a probe.

    PyTorch runs the tower and the step where no device here can, and where quantization would hide a difference.
    """
    known, original = vision.of(subject), _in_f32(artifact, subject.model)
    settings, images, tokenizer = known.settings, processors.photos()[:2], read_tokenizer(artifact)
    assert settings is not None
    prompt = processors.expanded(settings, tokenizer, images)
    if not (is_cheap := sum(x.pixels.size for block in prompt.blocks for x in block.pieces) <= 3 * _CHEAP_PIXELS):
        prompt = processors.expanded(settings, tokenizer, images := images[:1])
    inputs = {name: x for name, x in processors.inputs(known.processor, images).items() if name != "labels"}
    with torch.no_grad(), announce("Running PyTorch on an image"):
        expected = to_numpy(original(**inputs, use_cache=False).logits[0, -_ROWS:])

    def words(stepper: Any, where: str, tolerance: float) -> str | None:
        with announce(f"Checking images {where}"):
            gap = difference(_logits(stepper, settings, prompt).astype(np.float32), expected)
        return None if gap.within(tolerance) else f"{where}, the logits after an image have {gap}"

    outcomes = []
    for stepper in () if artifact.manifest.quantization or subject.packed else _steppers(artifact, is_cheap):
        with suppress(DeviceError):  # it is too small, which the step's own check has reported
            outcomes.append(words(stepper, f"on {stepper.device}", _tolerance(artifact)))
    if not outcomes:
        return words(_EagerStepper(artifact, original, _in_f32(artifact, step.model)), "in PyTorch", _IN_PYTORCH)
    return next(filter(None, outcomes), None)


def _tolerance(artifact: Artifact) -> float:
    """The errors of the tower and of the text model add up, and a probe's noise has not been measured."""
    entries = artifact.forward(), artifact.entries[vision_towers.METHOD]
    answers = ([x for call in calls_to_check(artifact, entry) for x in call.answers or ()] for entry in entries)
    return max(2 * sum(its[0].tolerance for its in answers if its), _IN_PYTORCH)


def _in_f32(artifact: Artifact, model: Any) -> Any:
    """A copy with the weights that the file is checked with."""
    sources = [x for entry in artifact.methods for x in entry.program.sources.values() if not x.constant]
    by_name, make = {} if artifact.has_weights else {name: x for x in sources for name in x.names}, seeded.Sources()

    def convert(name: str, tensor: torch.Tensor) -> torch.Tensor:
        tensor = to_torch(make(by_name[name])) if name in by_name else on_cpu(tensor)
        return tensor.float() if tensor.is_floating_point() else tensor

    return private_copy(model, convert)


def _steppers(artifact: Artifact, emulated: bool) -> Iterator[Stepper]:
    step = artifact.step()
    for module in step.modules:
        able = {device.description: device for device in devices.usable(module.backend) if device.runs(module)}
        for device in able.values():
            if device.description in module.checked_on and (emulated or not device.emulated):
                with suppress(DeviceError):
                    yield Stepper(artifact, step, device, module, checked_weights(artifact), None)


def _logits(stepper: Any, settings: VisionSettings, prompt: ImagePrompt) -> Array:
    def rows(block: Any) -> ImageRows:
        embeddings = block.embeddings(lambda piece: stepper.embed({PIXELS: settings.cells(piece)}))
        return ImageRows(block.start, embeddings, settings.bidirectional != "none", block.is_text)

    length, offsets = len(prompt.tokens), prompt.rope_offsets
    chunk = FixedCache(stepper, 1, length).chunk(0, prompt.tokens, 0, min(length, _ROWS))
    chunk = chunk._replace(
        images=list(map(rows, prompt.blocks)), rope_offsets=None if offsets is None else offsets[:-1]
    )
    stepper.start(paging.make_batch([chunk], [paging.SamplingRow()] * chunk.wanted))()
    logits = np.array(stepper.logits())
    stepper.allocate([])
    return logits


class _EagerStepper:
    """What `_logits` needs of a `Stepper`, by the definitions of the step's ops."""

    def __init__(self, artifact: Artifact, model: Any, step: Any):
        self.layout, self._model, self._step = StepLayout(artifact, artifact.step()), model, step
        self._caches: Sequence[torch.Tensor] = ()

    def allocate(self, pages: list[int]) -> None:
        self._caches = list(map(torch.zeros, self.layout.cache_shapes(pages).values())) if pages else ()

    @torch.no_grad()
    def embed(self, inputs: dict[str, Array]) -> Array:
        return to_numpy(getattr(self._model, vision_towers.METHOD)(torch.from_numpy(inputs[PIXELS])))

    @torch.no_grad()
    def start(self, batch: Batch) -> Callable[[], None]:
        arrays = self.layout.complete(batch) | {paging.EMBEDDINGS: batch.extras[paging.EMBEDDINGS]}
        arrays["previous"] = np.zeros((1, paging.CHOICE), np.int32)
        self._results = self._step(**{name: torch.tensor(x) for name, x in arrays.items()}, caches=self._caches)
        return lambda: None

    def logits(self) -> Array:
        return to_numpy(self._results[paging.LOGITS])
