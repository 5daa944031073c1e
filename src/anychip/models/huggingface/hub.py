"""Load a Hugging Face model from its id or its folder."""

import inspect
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import list_repo_files, snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file

from anychip.checkpoints import configs, reading, unexpected_keys
from anychip.checkpoints.extra_state import digest, is_extra_state
from anychip.core.dtypes import Array, to_numpy
from anychip.errors import AnychipError, CompileError
from anychip.models.huggingface import provenance, quantized_checkpoints, repository, tasks
from anychip.models.huggingface.awq import apply_activation_scales
from anychip.models.huggingface.repository import Repository
from anychip.support.progress import announce
from anychip.weights.derivations import require_finite

# In the order in which transformers looks for them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_REPORTED = {"output_loading_info": True, "ignore_mismatched_sizes": True}  # `_account` refuses those, by name


def load(name: str, remote_code: bool, revision: str | None = None, task: str | None = None) -> Any:
    """Load a model in its checkpoint's dtype.

    A folder with only a config gives a model whose parameters are on "meta".
    """
    if task is not None:
        tasks.check(task)
    with announce(f"Loading {name}"), _explained(name), _quiet():
        home = repository.locate(name, revision)
        _check_files(home)
        # Code in a repository is found by its id, since it may import files that have not been fetched.
        source, pinned = (name, {"revision": home.commit}) if remote_code and home.commit else (str(home.folder), {})
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=remote_code, **pinned)
        model_class = tasks.model_class(config, home, task, remote_code)
        options: dict[str, Any] = {"trust_remote_code": remote_code} if hasattr(model_class, "from_config") else {}
        settings, files = quantized_checkpoints.take_settings(config), _weight_files(home, config)
        if settings:
            model = _load_quantized(home, settings, _without_weights(config, model_class, options))
        elif not files and home.commit is None:
            model = _without_weights(config, model_class, options)
        else:
            model, report = model_class.from_pretrained(source, config=config, **_REPORTED, **options, **pinned)
            _account(model, report, name, _saved(files) if report["unexpected_keys"] else {})
        _read_generation_config(model, home)
    model.name_or_path, model.loaded_from = name, home
    return model


def onnx_file(name: str, revision: str | None = None) -> Path | None:
    """The ONNX export of an id that has no weights for PyTorch."""
    try:
        files = list_repo_files(name, revision=revision)
    except Exception:  # the error of loading it says more
        return None
    found = next((file for file in ("model.onnx", "onnx/model.onnx") if file in files), None)
    if found is None or any(file.endswith(".safetensors") or file in _WEIGHTS for file in files):
        return None
    wanted = ["*.json", "*.txt", "*.model", "*.jinja", f"{found}*"]
    with _explained(name):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=wanted))
    home = Repository(name, folder, folder.name, frozenset(files))
    for file in home.matching(*wanted, "*/config.json"):  # when the hub fails, it returns what an earlier run left
        home.file(file)
    return folder / found


def causal_logits(model: Any) -> Callable[[Array], Array]:
    """A module as it is, or an id or a folder in f32, as a function of token ids."""
    module = model if isinstance(model, torch.nn.Module) else load(str(model), remote_code=False).float()

    def logits(ids: Array) -> Array:
        with torch.no_grad():
            return to_numpy(module(input_ids=torch.from_numpy(ids))["logits"].float())

    return logits


def _check_files(home: Repository) -> None:
    if home.file("adapter_config.json") or home.matching("adapter_model.*"):
        raise CompileError(f"{home.name} has an adapter, which would be left out. {unexpected_keys.ADAPTER_ADVICE}")
    if not home.file("config.json"):
        raise CompileError(f"The folder {home.name} has no config.json, so it is not a Hugging Face model.")
    # It need not be asked for where the hub gives no list: the scales among the tensors are refused too.
    if home.matching(configs.MODELOPT):
        quantized_checkpoints.refuse(f"ModelOpt ({configs.MODELOPT})")
    home.json("generation_config.json")  # transformers passes over one that it cannot fetch or read


def _weight_files(home: Repository, config: Any) -> list[Path]:
    """Fetch all of the checkpoint's files."""
    named = getattr(config, "transformers_weights", None)
    for name in [named] if named else _WEIGHTS:
        if home.file(name):
            parts = sorted(set(home.json(name)["weight_map"].values())) if name.endswith(".json") else [name]
            return [home.file(part) or home.folder / part for part in parts]
    return [home.file(name) or home.folder / name for name in home.matching("*.safetensors", "pytorch_model*.bin")]


def _saved(files: list[Path]) -> dict[str, Callable[[], Any]]:
    """For each name in the checkpoint, a function that reads its value."""
    readers: dict[str, Callable[[], Any]] = {}
    for file in files:
        if file.suffix == ".safetensors":
            opened: Any = safe_open(file, "pt")
            readers |= {name: partial(opened.get_tensor, name) for name in opened.keys()}  # noqa: SIM118 - not a dict
        else:
            state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            readers |= {name: partial(state.get, name) for name in state}
    return readers


def _account(model: Any, report: Mapping[str, Any], name: str, saved: Mapping[str, Callable[[], Any]]) -> None:
    """Refuses a checkpoint whose unread tensors matter, and notes which of the model's own it lacks."""
    advice = f"Check that its config.json describes it, and that {type(model).__name__} is its class."
    if report["mismatched_keys"]:
        key, found, wanted = min(report["mismatched_keys"])
        raise CompileError(f"In the checkpoint of {name}, {key} has shape {[*found]}, and not {[*wanted]}. {advice}")

    def value(key: str) -> Any:
        """transformers reports a name as it would have it, which may be a newer one."""
        return saved[key]() if key in saved else torch.ones(1)

    family = provenance.family(model)
    has_head = any(key.startswith(f"{family.prefix}.") for key in saved)
    extra = [key for key in report["unexpected_keys"] if not is_extra_state(key) or digest(value(key))]
    if lost := unexpected_keys.consequential(
        extra, lambda key: to_numpy(value(key)), model.state_dict(), family, has_head
    ):
        raise CompileError(f"The checkpoint of {name} has {unexpected_keys.explain(lost, advice)}")
    absent = frozenset(report["missing_keys"])  # which is fine for those that only training reads
    optional = "add_pooling_layer" in inspect.signature(type(model)).parameters
    if optional and model.base_model is model and any(key.startswith("pooler.") for key in absent):
        model.pooler = None  # a masked language model has none
    model.absent_from_checkpoint = absent


def _read_generation_config(model: Any, home: Repository) -> None:
    """Give the model its generation config. Older checkpoints have these settings in config.json."""
    if model.can_generate():
        read = transformers.GenerationConfig.from_pretrained
        if home.file("generation_config.json"):
            model.generation_config = read(home.folder)
        else:
            model.generation_config = read(home.folder, config_file_name="config.json", _from_model_config=True)


def _without_weights(config: Any, model_class: Any, options: dict[str, Any]) -> Any:
    with torch.device("meta"):
        build = getattr(model_class, "from_config", None) or model_class._from_config
        return build(config, dtype=config.dtype or torch.float32, **options)


def _load_quantized(home: Repository, settings: Mapping[str, Any], empty: Any) -> Any:
    """The float model that the codes stand for, which is what gets exported. The codes go with it."""
    tensors = {key: tensor for file in reading.files(home.folder) for key, tensor in load_file(file).items()}
    transposed = [key for key, module in empty.named_modules() if isinstance(module, transformers.Conv1D)]
    packed = {}
    for module, codes, inputs in quantized_checkpoints.layers(settings, tensors):
        values = codes.values((len(codes.parts["codes"]), inputs))
        require_finite(values, [module])
        weight = torch.from_numpy(values if codes.order is None else values[:, codes.order.argsort()]).to(empty.dtype)
        is_transposed = any(
            key == module or key.endswith(f".{module}") or module.endswith(f".{key}") for key in transposed
        )
        tensors[f"{module}.weight"] = weight.T.contiguous() if is_transposed else weight
        packed[f"{module}.weight"] = codes
    for name, codes, experts in quantized_checkpoints.mxfp4_experts(settings, tensors):
        rows, words = codes.parts["codes"].shape
        require_finite(values := codes.values((rows, words * codes.packing.per_word)), [name])
        tensors[name], packed[name] = torch.from_numpy(values).to(empty.dtype).unflatten(0, (experts, -1)).mT, codes
    model, report = type(empty).from_pretrained(
        None, config=empty.config, state_dict=dict(tensors), dtype=empty.dtype, **_REPORTED
    )
    unread = {key for key in report["unexpected_keys"] if not quantized_checkpoints.is_for_the_cache(key, settings)}
    if str(settings["quant_method"]).lower() == "awq":
        unread -= apply_activation_scales(model, {key: tensors[key] for key in unread & tensors.keys()})
    report = {**report, "unexpected_keys": unread}
    _account(model, report, home.name, {key: partial(tensors.get, key) for key in tensors})
    model.packed_in_checkpoint = packed
    return model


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
        if isinstance(error, ImportError) and (packages := _missing_packages(error)):
            raise CompileError(
                f"{name} needs {' and '.join(packages)}, which {'is' if len(packages) == 1 else 'are'} not installed."
                f" Run: pip install {' '.join(packages)}"
            ) from error
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise CompileError(f"Cannot load {name} as a Hugging Face id or folder: {reason}") from error


def _missing_packages(error: ImportError) -> list[str]:
    """Python names a missing module. transformers gives the command that installs it."""
    if commands := re.findall(r"pip\s+install\s+(?:-\S+ )*((?:\w[\w\[\]-]* ?)+)", str(error)):
        return list(dict.fromkeys(" ".join(commands).split()))
    return [error.name] if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name else []
