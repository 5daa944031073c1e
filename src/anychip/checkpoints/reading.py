"""Find a program's sources in whatever was given as `weights=`."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from anychip.checkpoints.unexpected_keys import ADAPTER_ADVICE, is_adapter, listed
from anychip.core.dtypes import Array, is_float, to_numpy
from anychip.core.program import Source
from anychip.errors import WeightsError
from anychip.support.files import stamp

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]
Readers = dict[str, Callable[[], Array]]


def source_reader(readers: Readers, sources: list[Source]) -> Callable[[str], Array]:
    """A function from a source's first name to its value. Missing tensors are reported now, all at once."""
    missing = [source.names[0] for source in sources if not readers.keys() & source.names]
    if missing:
        held = f"has names such as {next(iter(readers))}" if readers else "is empty"
        advice = ADAPTER_ADVICE if any(map(is_adapter, readers)) else "Pass the compiled module's state_dict()."
        raise WeightsError(f"The weights lack {listed(missing)}. The checkpoint {held}. {advice}")
    by_name = {source.names[0]: source for source in sources}
    return lambda name: _read(by_name[name], readers)


def _read(source: Source, readers: Readers) -> Array:
    name, *others = (name for name in source.names if name in readers)
    tensor = readers[name]()
    if tensor.shape != source.shape:
        raise WeightsError(
            f"{name}: compiled for shape {list(source.shape)}, but the weights have {list(tensor.shape)}."
        )
    if is_float(tensor.dtype) != ("f" in source.dtype):
        raise WeightsError(f"{name}: compiled for {source.dtype}, but the weights have {tensor.dtype}.")
    for other in others:
        twin = readers[other]()
        if twin.ctypes.data != tensor.ctypes.data and not np.array_equal(twin, tensor, equal_nan=True):
            raise WeightsError(f"{name} and {other} were one tensor when compiled, but differ here. Compile again.")
    return tensor


def tensors(checkpoint: Checkpoint) -> Readers:
    """For each name, a function that reads its value."""
    if isinstance(checkpoint, Mapping):
        return {str(name): partial(_from_mapping, name, value) for name, value in checkpoint.items()}
    if not isinstance(checkpoint, str | os.PathLike):
        kind = type(checkpoint).__name__
        raise WeightsError(f"weights= takes a safetensors file, a model folder or a state_dict(), not a {kind}.")
    from safetensors import SafetensorError, safe_open

    readers: Readers = {}
    for path in files(Path(checkpoint)):
        opened = stamp(path)
        try:
            file = safe_open(path, "numpy", backend="pread")  # a mapped file that is cut short kills the process
        except (OSError, SafetensorError) as error:
            raise WeightsError(f"Cannot read {path} as safetensors: {error}") from error
        readers |= {name: partial(_from_file, file, path.absolute(), opened, name) for name in file.keys()}  # noqa: SIM118 - not a dict
    return readers


def _from_file(file: Any, path: Path, opened: object, name: str) -> Array:
    try:
        return np.asarray(file.get_tensor(name))
    except Exception as error:  # for a type that NumPy lacks, each release of safetensors raises another kind
        kind = file.get_slice(name).get_dtype()
        raise WeightsError(f"Cannot read {name}, which is in {kind}. Give the weights in f32, f16 or bf16.") from error
    finally:
        if stamp(path) != opened:
            raise WeightsError(f"{path} was written over while it was being read. Load the model again.")


def _from_mapping(name: str, value: Any) -> Array:
    if getattr(value, "is_meta", False):
        raise WeightsError(f"{name} is on the meta device, so it has no values. Pass real weights.")
    try:
        return to_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise WeightsError(f"{name} is not a dense tensor: {error}") from error


def files(path: Path) -> list[Path]:
    """The safetensors files that `path` stands for. Where a folder has several kinds, transformers' choice."""
    if not path.is_dir():
        return [path]
    if (whole := path / "model.safetensors").exists():
        return [whole]
    index = path / "model.safetensors.index.json"
    if index.exists():
        try:
            return [path / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise WeightsError(f"{index} is not a safetensors index: {error!r:.100}") from error
    found = list(path.glob("*.safetensors"))
    if len(found) != 1:
        raise WeightsError(f"{path} holds {len(found)} .safetensors files and no index. Name the file to use.")
    return found


def folder_of(checkpoint: Checkpoint | None) -> Path | None:
    """The model folder whose other files describe these weights."""
    if not isinstance(checkpoint, str | os.PathLike):
        return None
    path = Path(checkpoint)
    return path if path.is_dir() else path.parent if path.name == "model.safetensors" else None


def read_settings(path: Path, kind: type = dict) -> Any:
    """A JSON file of a model folder. It is empty if there is no such file."""
    if not path.is_symlink() and not path.exists():
        return kind()
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise WeightsError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(settings, kind) or (isinstance(settings, list) and {*map(type, settings)} - {dict}):
        raise WeightsError(f"{path} is JSON, but does not hold a model's settings.")
    return settings
