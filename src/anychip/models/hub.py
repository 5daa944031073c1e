"""Load a Hugging Face model from its id or its folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import list_repo_files, snapshot_download
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

from anychip.dtypes import Array, to_numpy
from anychip.errors import AnychipError, CompileError
from anychip.models import quantized
from anychip.progress import step
from anychip.weights import checkpoints
from anychip.weights.recipes import require_finite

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
        if getattr(config, "quantization_config", None):
            return _load_quantized(name, config, model_class, options)
        if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
            return _without_weights(config, model_class, options)
        model, report = model_class.from_pretrained(name, config=config, output_loading_info=True, **options)
    model.absent_from_checkpoint = frozenset(report["missing_keys"])  # which is fine for those that only training reads
    return model


def onnx_file(name: str) -> Path | None:
    """For an id that has an ONNX export and no weights for PyTorch."""
    try:
        files = list_repo_files(name)
        found = next((file for file in ("model.onnx", "onnx/model.onnx") if file in files), None)
        if found is None or any(fnmatch(file, pattern) for file in files for pattern in _WEIGHT_FILES):
            return None
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", f"{found}*"]), found)
    except Exception:  # the error of loading it says more
        return None


def causal_logits(model: Any) -> Callable[[Array], Array]:
    """A module as it is, or an id or a folder in f32, as a function of token ids."""
    module = model if isinstance(model, torch.nn.Module) else load(str(model), remote_code=False).float()

    def logits(ids: Array) -> Array:
        with torch.no_grad():
            return to_numpy(module(input_ids=torch.from_numpy(ids))["logits"].float())

    return logits


def _without_weights(config: Any, model_class: Any, options: dict[str, bool]) -> Any:
    with torch.device("meta"):
        build = getattr(model_class, "from_config", None) or model_class._from_config
        return build(config, dtype=config.dtype or torch.float32, **options)


def _load_quantized(name: str, config: Any, model_class: Any, options: dict[str, bool]) -> Any:
    """The float model that the codes stand for, which is what gets exported. The codes go with it."""
    settings = dict(config.quantization_config)
    quantized.check(settings)
    del config.quantization_config
    folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.safetensors", "*.json"])
    tensors = {key: tensor for file in checkpoints.files(Path(folder)) for key, tensor in load_file(file).items()}
    empty, packed = _without_weights(config, model_class, options), {}
    transposed = [key for key, module in empty.named_modules() if isinstance(module, transformers.Conv1D)]
    for module, codes, inputs in quantized.layers(settings, tensors):
        values = codes.values((len(codes.parts["codes"]), inputs))
        require_finite(values, [module])
        weight = torch.from_numpy(values if codes.order is None else values[:, codes.order.argsort()]).to(empty.dtype)
        is_transposed = any(
            key == module or key.endswith(f".{module}") or module.endswith(f".{key}") for key in transposed
        )
        tensors[f"{module}.weight"] = weight.T.contiguous() if is_transposed else weight
        packed[f"{module}.weight"] = codes
    model, report = type(empty).from_pretrained(
        None, config=config, state_dict=tensors, dtype=empty.dtype, output_loading_info=True
    )
    model.absent_from_checkpoint, model.packed_in_checkpoint = frozenset(report["missing_keys"]), packed
    model.name_or_path = name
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
    except AnychipError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CompileError(
                f"{name} needs to run Python code from its repository. If you trust that code, pass"
                " --trust-remote-code (trust_remote_code=True)."
            ) from error
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        raise CompileError(f"Cannot load {name} as a Hugging Face id or folder: {reason}") from error
