"""Describe the model that is being compiled, for `weights=` to compare other checkpoints with."""

import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

import torch

from anychip.artifact.provenance import Config, ModelFamily, Provenance
from anychip.checkpoints import configs, extra_state, preprocessing
from anychip.core.program import Program
from anychip.core.records import replace
from anychip.frontend.subject import Subject
from anychip.models.huggingface import is_transformers, repository
from anychip.models.huggingface.inputs import is_vision_language
from anychip.models.huggingface.preprocessing import UnsupportedError, image_processor
from anychip.models.huggingface.repository import Repository

_LOOKUP = re.compile(r"""config\.(\w+)|attr\([\w.]*config, ["'](\w+)|kwargs\.(?:pop|get)\(["'](\w+)""")
_SHARED_CODE = ("transformers.masking_utils", "transformers.modeling_rope_utils")
_ALWAYS_CONSULTED = ("model_type", "rope_parameters", "rope_scaling", "rope_theta", "is_causal", *configs.QUANTIZED)
# Settings that most models' `forward` never reads, each with the attributes that may hold it.
_SELDOM_READ: dict[str, tuple[str, ...]] = {
    **{f"{token}_token_id": () for token in ("bos", "eos", "sep", "cls", "unk", "decoder_start")},
    "pad_token_id": ("padding_idx", "pad_index"),
    "max_position_embeddings": ("max_positions",),
}
_ROPES_OF_ANY_LENGTH = {"default", "linear", "llama3"}
_IMAGE_SETTINGS = ("size", "resample", "crop_size", "crop_pct", "rescale_factor", "image_mean", "image_std")


def of(subject: Subject, *programs: Program) -> Provenance:
    model: Any = subject.model
    state = model.state_dict() if isinstance(model, torch.nn.Module) else model.state_dict
    extra = {name: extra_state.digest(value) for name, value in state.items() if extra_state.is_extra_state(name)}
    names = {spelling for name in state.keys() - extra for spelling in (name, *subject.aliases.get(name, ()))}
    unread = names.difference(*(source.names for program in programs for source in program.sources.values()))
    found = Provenance(type(model).__name__, tuple(sorted(unread)), extra)
    if is_transformers(model):
        from anychip.models.huggingface.tasks import task_of

        home = repository.of(model)
        found = replace(found, family=family(model), config=_config(model, home), task=task_of(model))
        if home:
            defaults = _image_defaults(subject) if "pixel_values" in subject.kwargs or is_vision_language(model) else {}
            steps = preprocessing.settings(home.folder, defaults)
            found = replace(found, commit=home.commit, preprocessing=steps, image_defaults=defaults)
    elif isinstance(settings := getattr(model, "config", None), Mapping) and hasattr(model, "config_name"):
        found = replace(found, config=_arguments(model, settings))
    return found


def family(model: Any) -> ModelFamily:
    ignored = sorted(model._keys_to_ignore_on_load_unexpected or ())
    return ModelFamily(model.base_model_prefix, model.base_model is model, tuple(ignored))


def _config(model: Any, home: Repository | None) -> Config:
    settings, saved = _flat(model.config.to_dict()), None
    if home and (written := home.json("config.json")):
        with suppress(Exception):  # a user's module may have been given another config since it was loaded
            if (
                hasattr(model, "loaded_from")
                or _flat(type(model.config).from_dict(json.loads(json.dumps(written))).to_dict()) == settings
            ):
                saved = _flat(written)
    classes = {base for module in model.modules() for base in type(module).__mro__ if _is_the_models(base)}
    modules = {kind.__module__ for kind in (*classes, *(type(part) for _, part in _parts(model.config)))}
    consulted = {*_ALWAYS_CONSULTED, *model.config.attribute_map}
    for name in modules.union(_SHARED_CODE):
        with suppress(OSError, TypeError, KeyError):  # a notebook has no source
            consulted |= {"".join(found) for found in _LOOKUP.findall(inspect.getsource(sys.modules[name]))}
    used = {name for kind in classes for name in _names_in_methods(kind)}
    idle = {name for name, aliases in _SELDOM_READ.items() if not used & {name, *aliases}}
    ropes = {value for path, value in settings.items() if path.endswith("rope_type")}
    if not ropes or ropes - _ROPES_OF_ANY_LENGTH:
        idle.discard("max_position_embeddings")
    config = Config(settings, _defaults(model.config), saved, tuple(sorted(consulted)), tuple(sorted(idle)))
    return config.without_notes()


def _arguments(model: Any, settings: Mapping[str, Any]) -> Config:
    """The config of a diffusers model holds the arguments of its class."""
    parameters = inspect.signature(type(model)).parameters
    return Config(
        _flat(settings), _flat({name: parameter.default for name, parameter in parameters.items()})
    ).without_notes()


def _image_defaults(subject: Subject) -> dict[str, Any]:
    with suppress(UnsupportedError, TypeError):  # timm's has no defaults, and must be given all its settings
        if hasattr(processor := image_processor(subject), "valid_kwargs"):
            usual = dict.fromkeys(processor.valid_kwargs.__annotations__) | type(processor)().to_dict()
            return {name: value for name, value in usual.items() if name.startswith("do_") or name in _IMAGE_SETTINGS}
    return {}


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by path, as JSON has them."""
    return configs.flattened(json.loads(json.dumps(dict(settings), default=str, skipkeys=True)))


def _parts(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from _parts(part, f"{prefix}{name}.")


def _defaults(config: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for prefix, part in _parts(config):
        declared = {name: each.default for name, each in inspect.signature(type(part)).parameters.items()}
        declared |= {each.name: each.default for each in dataclasses.fields(part)}
        declared = {name: value for name, value in declared.items() if name not in part.sub_configs}
        declared["model_type"] = part.model_type if prefix else None
        if "rope_theta" in (getattr(part, "rope_parameters", None) or {}):
            declared["rope_parameters"] = {"rope_type": "default", "rope_theta": getattr(part, "default_theta", None)}
        found |= {prefix + path: value for path, value in _flat(declared).items()}
    return found


def _is_the_models(kind: type) -> bool:
    """Whether a class has the model's own code, and not PyTorch's or what all of transformers' models inherit."""
    shared = ("torch.", "builtins", "transformers.modeling_utils", "transformers.generation.", "transformers.utils.")
    return not kind.__module__.startswith((*shared, "transformers.integrations.", "transformers.distributed."))


def _names_in_methods(kind: type) -> Iterator[str]:
    """The attributes and strings that a call of the module may use."""
    for name, method in vars(kind).items():
        if not re.search(r"init|generat|resize", name):
            method = inspect.unwrap(getattr(method, "__func__", None) or getattr(method, "fget", method))
            yield from _names_in(method.__code__) if inspect.isfunction(method) else ()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant
