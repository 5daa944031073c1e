"""Complete a transformers model's `Subject` with inputs, dynamic sizes, and its checkpoint's names."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from anychip.core.methods import in_method
from anychip.core.records import replace
from anychip.frontend.exporting.examples import bind
from anychip.frontend.module.copying import named_tensors, private_copy
from anychip.frontend.module.methods import function_of
from anychip.frontend.subject import Subject
from anychip.models.huggingface import dynamic_rope, inputs, recurrent_layers
from anychip.models.huggingface.image_sizes import processor_sized
from anychip.models.huggingface.moe import names_in_pieces, stacked_codes, use_grouped_products
from anychip.models.reshaping import Shapes, reshape

_LEGACY_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


def complete(subjects: Sequence[Subject], shapes: Sequence[Shapes]) -> list[Subject]:
    """The methods of one model, each with its own `shapes`."""
    assert isinstance(subjects[0].model, torch.nn.Module)
    model: Any = private_copy(subjects[0].model)
    for part in model.modules():
        if hasattr(getattr(part, "config", None), "use_cache"):
            part.config.use_cache = False  # a cache object cannot be an output
    recurrent_layers.install(model)
    _restore_constants(model)
    _install_recorders(model)
    use_grouped_products(model)
    dynamic_rope.install(model)
    shared = {
        "model": model,
        "aliases": (aliases := _checkpoint_names(model)),
        "absent": getattr(model, "absent_from_checkpoint", frozenset()),
        "packed": stacked_codes(model, aliases),
    }
    completed = []
    for subject, its_shapes in zip(subjects, shapes, strict=True):
        with in_method(subject.method):
            completed.append(_with_inputs(replace(subject, **shared), its_shapes))
    return completed


def _with_inputs(subject: Subject, shapes: Shapes) -> Subject:
    model: Any = subject.model
    given, accepted = _by_name(subject), inspect.signature(function_of(model, subject.method)).parameters
    example = inputs.add_optional(model, accepted, given or (inputs.invent(model, accepted) if accepted else {}))
    axes = inputs.dynamic_axes(example) if subject.dynamic_shapes is None else subject.dynamic_shapes
    if subject.dynamic_shapes is None and inputs.is_vision_language(model):
        axes = inputs.with_fixed_images(example, axes)
    if subject.dynamic_shapes is None and not given and "pixel_values" not in shapes:
        processor_sized(subject, example, axes)
    if isinstance(axes, tuple | list):
        axes = dict(zip(given, axes, strict=False))
    if shapes:
        followed = {name: sizes for name, sizes in inputs.with_followers(example, shapes).items() if sizes is not None}
        resized = reshape(Subject(subject.name, model, (), example, axes), followed)
        example, axes = dict(resized.kwargs), resized.dynamic_shapes
    implied = {"use_cache": False, "return_dict": True, "output_attentions": False, "output_hidden_states": False}
    implied = {name: getattr(model.config, name, default) for name, default in implied.items() if name not in example}
    return replace(
        subject,
        args=(),
        kwargs={name: example[name] for name in sorted(example, key=lambda name: [*accepted, name].index(name))},
        dynamic_shapes=inputs.extend_axes(example, axes),
        fills=inputs.fills(model, accepted, example),
        implied=implied,
    )


def _by_name(subject: Subject) -> dict[str, Any]:
    positional = dict(zip(bind(subject).arguments, subject.args, strict=False)) if subject.args else {}
    return {name: value for name, value in {**positional, **subject.kwargs}.items() if value is not None}


def _install_recorders(model: Any) -> None:
    """The first call for hidden states, such as a vision tower's, would install these hooks, and so look like state."""
    tower = model.config.vision_config if inputs.is_vision_language(model) else None
    for part in model.modules():
        if not getattr(part, "_can_record_outputs", None):
            continue
        if part.config is tower or part.config.output_hidden_states or part.config.output_attentions:
            maybe_install_capturing_hooks(part)


def _restore_constants(model: Any) -> None:
    """Compute the buffers that no checkpoint holds, such as rotary frequencies, where "meta" has left them empty."""
    owners: dict[Any, Any] = {}
    for owner in model.modules():  # outer models come first, so the innermost wins
        if isinstance(owner, transformers.PreTrainedModel):
            owners |= dict.fromkeys(owner.modules(), owner)
    for module, owner in owners.items():
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        empty = {name: buffer for name, buffer in unsaved.items() if buffer is not None and buffer.is_meta}
        if not empty:
            continue
        # Initialise from two different starts. A buffer that keeps them was not computed, and stays on "meta".
        results = []
        for start in (0, 1):
            module._buffers |= {name: torch.full_like(buffer, start, device="cpu") for name, buffer in empty.items()}
            with torch.no_grad():
                owner._init_weights(module)
            results.append(dict(module._buffers))
        module._buffers |= {name: old for name, old in empty.items() if not results[0][name].equal(results[1][name])}


def _checkpoint_names(model: Any) -> dict[str, tuple[str, ...]]:
    """The names that a checkpoint may have for each tensor.

    A checkpoint may add or lack the base model's prefix, and may use names that transformers has since changed.
    """
    saved = _saved_names(model) | {name: [pattern] for name, pattern in names_in_pieces(model).items()}
    prefix = f"{model.base_model_prefix}."
    aliases = {}
    for name, _ in named_tensors(model):
        spellings = [name, *saved.get(name, ())]
        spellings += [
            s.removesuffix(new) + old for s in spellings for new, old in _LEGACY_NAMES.items() if s.endswith(new)
        ]
        if model.base_model is model:
            spellings += [prefix + spelling for spelling in spellings]
        else:
            spellings += [spelling.removeprefix(prefix) for spelling in spellings]
        aliases[name] = spellings
    # A name that another tensor has, or that two would share, is no alias.
    claims: dict[str, set[int]] = {}
    for name, tensor in named_tensors(model):
        for spelling in aliases[name]:
            claims.setdefault(spelling, set()).add(id(tensor))
    return {name: tuple(s for s in dict.fromkeys(names) if len(claims[s]) == 1) for name, names in aliases.items()}


def _saved_names(model: Any) -> dict[str, list[str]]:
    from transformers.core_model_loading import revert_weight_conversion

    markers = {name: torch.empty_like(tensor, device="meta") for name, tensor in model.state_dict().items()}
    by_marker = {id(marker): name for name, marker in markers.items()}
    reverted = revert_weight_conversion(model, dict(markers))
    return {by_marker[id(marker)]: [saved] for saved, marker in reverted.items() if id(marker) in by_marker}
