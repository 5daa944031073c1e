"""The class that a Hugging Face checkpoint is loaded with. Tasks have the names of transformers' pipelines."""

import re
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from anychip.checkpoints.configs import other_head
from anychip.errors import CompileError
from anychip.models.huggingface.repository import Repository

_FEATURES = "feature-extraction"
# Each task's automatic classes, without "AutoModel". A class that serves several tasks is named for the first.
_TASKS = {
    "text-generation": ("ForCausalLM",),
    "text-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering",),
    "multiple-choice": ("ForMultipleChoice",),
    "text2text-generation": ("ForSeq2SeqLM",),
    "fill-mask": ("ForMaskedLM",),
    "image-classification": ("ForImageClassification",),
    "zero-shot-image-classification": ("ForZeroShotImageClassification",),
    "object-detection": ("ForObjectDetection",),
    "image-segmentation": ("ForImageSegmentation", "ForSemanticSegmentation"),
    "depth-estimation": ("ForDepthEstimation",),
    "image-text-to-text": ("ForImageTextToText",),
    "automatic-speech-recognition": ("ForCTC", "ForSpeechSeq2Seq"),
    "audio-classification": ("ForAudioClassification",),
    _FEATURES: ("",),
}
_ALIASES = {
    "sentiment-analysis": "text-classification",
    "zero-shot-classification": "text-classification",
    "ner": "token-classification",
    "summarization": "text2text-generation",
    "translation": "text2text-generation",
    "text-ranking": "text-classification",
    "image-feature-extraction": _FEATURES,
    "sentence-similarity": _FEATURES,
}


def _canonical(task: str) -> str:
    return _ALIASES.get("translation" if re.fullmatch(r"translation_\w+_to_\w+", task) else task, task)


def check(task: object) -> None:
    if not isinstance(task, str) or _canonical(task) not in _TASKS:
        raise CompileError(f"There is no task {task!r}. Use one of {', '.join(sorted(_TASKS))}.")


def model_class(config: Any, home: Repository, task: str | None, remote_code: bool) -> Any:
    """The class to load.

    Without a `task`, the class that the checkpoint was saved from, unless its other files say otherwise.
    """
    code = getattr(config, "auto_map", {}) if remote_code else {}
    task = task and _canonical(task)
    if _pools(home) and task in (None, _FEATURES):
        # sentence-transformers runs only the encoder of a T5.
        encodes = config.is_encoder_decoder or any(name.endswith("EncoderModel") for name in config.architectures or ())
        if encodes and _class_names(config, "ForTextEncoding") and "AutoModel" not in code:
            return transformers.AutoModelForTextEncoding
        return transformers.AutoModel
    if task is not None:
        return _for_task(config, home.name, task, code)
    for architecture in config.architectures or ():
        for auto_class, reference in code.items():
            if str(reference).endswith(f".{architecture}"):
                return getattr(transformers, auto_class)
        if hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    if config.model_type == "timm_wrapper" and (home.json("config.json").get("num_classes") or 0) > 0:
        return transformers.AutoModelForImageClassification
    if (
        _class_names(config, "ForCausalLM")
        and not _class_names(config, "ForMaskedLM")
        and not config.is_encoder_decoder
    ):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def task_of(model: Any) -> str | None:
    """A model's task, or `None` for a class that no task has, such as one for pre-training."""
    classes = {base.__name__ for base in type(model).__mro__}
    for task, endings in _TASKS.items():
        if any(classes & _class_names(model.config, ending) for ending in endings):
            return task
    return _FEATURES if model.base_model is model or classes & _class_names(model.config, "ForTextEncoding") else None


def _for_task(config: Any, name: str, task: str, code: dict[str, Any]) -> Any:
    for ending in _TASKS[task]:
        classes = _class_names(config, ending)
        if any(other_head(each, config.architectures) for each in classes):
            raise CompileError(f"The head of {name} was trained as a {config.architectures[0]}, and not for {task}.")
        if f"AutoModel{ending}" in code:
            return getattr(transformers, f"AutoModel{ending}")
        if classes:
            saved = sorted(classes.intersection(config.architectures or ()))
            return getattr(transformers, saved[0] if saved else f"AutoModel{ending}")
    offered = [each for each, endings in _TASKS.items() if any(_class_names(config, ending) for ending in endings)]
    raise CompileError(f"A {config.model_type} model has no class for {task}. Its tasks are {', '.join(offered)}.")


def _class_names(config: Any, ending: str) -> set[str]:
    mapping = getattr(modeling_auto, f"AutoModel{ending}")._model_mapping._model_mapping
    names = mapping.get(config.model_type, ())
    return {names} if isinstance(names, str) else set(names)


def _pools(home: Repository) -> bool:
    """Whether sentence-transformers makes a vector of its hidden states. Its cross-encoders keep their head."""
    if not (steps := home.json("modules.json")):
        return False
    kind = (home.json("config_sentence_transformers.json") or {}).get("model_type")
    modules = [str(step["type"]).rpartition(".")[2] for step in steps]
    if kind == "CrossEncoder" or "SpladePooling" in modules:
        return False
    return kind == "SentenceTransformer" or any(module.endswith("Pooling") for module in modules)
