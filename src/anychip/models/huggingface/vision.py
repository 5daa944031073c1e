"""Find out whether a language model can take images, and give it the method that embeds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anychip.core.methods import FORWARD
from anychip.core.program import Signature
from anychip.core.records import replace
from anychip.errors import RefusalError
from anychip.frontend.subject import Axis, Subject
from anychip.models.huggingface import causal_lm, image_inputs, inputs, preprocessing, processors, vision_towers
from anychip.models.huggingface.preprocessing import UnsupportedError
from anychip.preprocessing.vision import PIXELS, Piece, VisionSettings
from anychip.support.paths import without_folders
from anychip.support.progress import log

_GRID = (3, 5)  # of the example


@dataclass
class Vision:
    """What a compile knows of a model's images. It has either `settings` or a `refusal`."""

    settings: VisionSettings | None = None
    refusal: str = ""
    processor: Any = None
    bidirectional: frozenset[str] = frozenset()  # as for `ImageInputs`
    templates: dict[str, str] = field(default_factory=dict)  # the processor's, which may not be the tokenizer's

    def inputs(self, tower: Signature) -> image_inputs.ImageInputs:
        assert self.settings is not None
        width, whole = int(tower.outputs[0].shape[1]), self.settings.bidirectional == "prompt"
        return image_inputs.ImageInputs(width, self.settings.multi_axis, self.bidirectional, whole)

    def refuse(self, name: str, reason: str, strict: bool) -> None:
        self.settings, self.refusal = None, without_folders(reason).rstrip(".")
        log.debug("Images are refused", exc_info=True)
        if strict:
            raise RefusalError(f"The file for {name} would take no images: {self.refusal}.")
        log.warning("The file will generate from text, but take no images: %s.", self.refusal)


def of(subject: Subject) -> Vision:
    found: Vision = getattr(type(subject.model), "anychip_vision", Vision())
    return found


def with_tower(subjects: Sequence[Subject], strict: bool) -> list[Subject]:
    """The subjects, with the vision tower's method if the first can generate from images."""
    main, vision = subjects[0], Vision()
    model: Any = main.model
    if main.method != FORWARD or not inputs.is_vision_language(model) or causal_lm.refusal(main):
        return [*subjects]
    kind = type(model)
    members = {"anychip_vision": vision, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    model.__class__ = type(kind.__name__, (kind,), members)
    try:
        return [*subjects, *_tower(main, vision)]
    except RefusalError:
        raise
    except UnsupportedError as error:
        vision.refuse(main.name, str(error), strict)
    except Exception as error:  # each processor has settings of its own
        reason = f"its processor is not supported ({type(error).__name__}: {preprocessing.first_sentence(error)})"
        vision.refuse(main.name, reason, strict)
    return [*subjects]


def _tower(main: Subject, vision: Vision) -> list[Subject]:
    model: Any = main.model
    if (processor := processors.load(main)) is None:
        vision.refusal = "it was compiled without a processor. Compile a folder that has one, and a tokenizer"
        return []
    vision.processor, vision.templates = processor, preprocessing.chat_templates(processor)
    settings, tokenizer = processors.settings_of(processor, model.config), preprocessing.tokenizer(main)
    assert tokenizer is not None
    processors.require_parity(settings, tokenizer, processor)
    photo = processors.photos()[0]
    probe = processors.inputs(processor, [photo])
    vision.bidirectional, sees_text = image_inputs.seen_ahead(model, probe, settings.token_id)
    ahead: Any = "prompt" if sees_text else "image" if vision.bidirectional else "none"
    settings = replace(settings, bidirectional=ahead, multi_axis=hasattr(model.base_model, "get_rope_index"))
    rank = probe[PIXELS].ndim

    def method(self: Any, pixel_values: Tensor) -> Tensor:
        return vision_towers.embeddings(self, pixel_values, settings, rank)

    setattr(type(model), vision_towers.METHOD, method)
    if settings.has_grid:
        photo, axes = photo.resize([n * settings.cell for n in _GRID[::-1]]), {0: Axis("rows"), 1: Axis("columns")}
        piece = Piece(np.asarray(photo), _GRID, 0)
    else:
        piece, axes = settings.cut(photo)[0][-1], {}
    example, vision.settings = torch.from_numpy(settings.cells(piece)).to(model.dtype), settings
    own = replace(main, kwargs={PIXELS: example}, dynamic_shapes={PIXELS: axes}, fills={}, implied={})
    return [replace(own, method=vision_towers.METHOD)]
