"""The method that makes an encoder-decoder's embeddings, once for each prompt."""

import inspect
from collections.abc import Sequence
from typing import Any

from anychip.core.methods import FORWARD
from anychip.core.program import Signature
from anychip.core.records import replace
from anychip.frontend.subject import Subject
from anychip.models.huggingface import causal_lm, inputs

METHOD = "encoder_states"


def is_needed(subject: Subject) -> bool:
    model: Any = subject.model
    return subject.method == FORWARD and model.config.is_encoder_decoder and not causal_lm.refusal(subject)


def with_encoder(subjects: Sequence[Subject]) -> list[Subject]:
    """The subjects, with that method if the first can generate with it. It takes one input, which needs no mask."""
    main = subjects[0]
    model: Any = main.model
    if not is_needed(main):
        return [*subjects]
    kind, name = type(model), model.main_input_name

    def encoder_states(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.get_encoder()(*args, **kwargs, return_dict=True)[0]

    parameters = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in ("self", name)]
    vars(encoder_states)["__signature__"] = inspect.Signature(parameters)
    identity = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    model.__class__ = type(kind.__name__, (kind,), {METHOD: encoder_states, **identity})
    shapes = main.dynamic_shapes
    if hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection, which knows tensors by identity, or AdditionalInputs
        shapes = inputs.extend_axes(main.kwargs, shapes.dynamic_shapes(model, (), dict(main.kwargs)))
    axes = {axis: size for axis, size in ((shapes or {}).get(name) or {}).items() if axis}
    own = replace(main, kwargs={name: main.kwargs[name][:1]}, dynamic_shapes={name: axes}, fills={}, implied={})
    return [*subjects, replace(own, method=METHOD)]


def encoding(subject: Subject, encoder: Signature) -> causal_lm.Encoding:
    _, length, width = encoder.outputs[0].shape
    limits = [symbol.max_size for symbol in encoder.symbols if symbol.name == length]
    model: Any = subject.model
    limits += [getattr(getattr(model.get_encoder(), "config", None), "max_position_embeddings", None)] * bool(limits)
    return causal_lm.Encoding(int(width), length if isinstance(length, int) else min(filter(None, limits), default=0))
