"""Load a Hugging Face model from its id or its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from anychip.errors import CompileError
from anychip.progress import step

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


def load(name: str, remote_code: bool) -> Any:
    """In its checkpoint's dtype. A folder with only a config gives a model whose parameters are on "meta"."""
    folder = Path(name)
    if folder.is_dir() and not (folder / "config.json").exists():
        raise CompileError(f"The folder {name} has no config.json, so it is not a Hugging Face model.")
    with step(f"Loading {name}"), _explained(name), _quiet():
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=remote_code)
        model_class = _model_class(config, remote_code)
        options = {"trust_remote_code": remote_code} if hasattr(model_class, "from_config") else {}
        if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
            with torch.device("meta"):
                build = getattr(model_class, "from_config", None) or model_class._from_config
                return build(config, dtype=config.dtype or torch.float32, **options)
        model, report = model_class.from_pretrained(name, config=config, output_loading_info=True, **options)
    model.absent_from_checkpoint = frozenset(report["missing_keys"])  # which is fine for those that only training reads
    return model


def _model_class(config: Any, remote_code: bool) -> Any:
    """The class that the checkpoint was saved from decides the task."""
    for architecture in config.architectures or ():
        for auto_class, code in getattr(config, "auto_map", {}).items():
            if remote_code and str(code).endswith(f".{architecture}"):
                return getattr(transformers, auto_class)
        if hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    kind = config.model_type
    only_decodes = kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder
    if only_decodes and kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


@contextmanager
def _quiet() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CompileError(
                f"{name} needs to run Python code from its repository. If you trust that code, pass"
                " --trust-remote-code (trust_remote_code=True)."
            ) from error
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        raise CompileError(f"Cannot load {name} as a Hugging Face id or folder: {reason}") from error
