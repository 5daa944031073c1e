"""Find a program's sources in whatever was given as `weights=`."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from anychip.dtypes import Array, is_float, to_numpy
from anychip.errors import WeightsError
from anychip.program import Source

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]
_Readers = dict[str, Callable[[], Array]]


def source_reader(checkpoint: Checkpoint, sources: list[Source]) -> Callable[[str], Array]:
    """A function from a source's first name to its value. Missing tensors are reported now, all at once."""
    readers = _open(checkpoint)
    missing = [source.names[0] for source in sources if not readers.keys() & source.names]
    if missing:
        listed = ", ".join(missing[:4]) + (f" and {len(missing) - 4} more" if len(missing) > 4 else "")
        held = f"has names such as {next(iter(readers))}" if readers else "is empty"
        raise WeightsError(
            f"The weights lack {listed}. The checkpoint {held}; pass the compiled module's state_dict()."
        )
    by_name = {source.names[0]: source for source in sources}
    return lambda name: _read(by_name[name], readers)


def _read(source: Source, readers: _Readers) -> Array:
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


def _open(checkpoint: Checkpoint) -> _Readers:
    if isinstance(checkpoint, Mapping):
        return {name: partial(_from_mapping, name, value) for name, value in checkpoint.items()}
    if not isinstance(checkpoint, str | os.PathLike):
        kind = type(checkpoint).__name__
        raise WeightsError(f"weights= takes a safetensors file, a model folder or a state_dict(), not a {kind}.")
    from safetensors import SafetensorError, safe_open

    readers: _Readers = {}
    for path in files(Path(checkpoint)):
        try:
            file = safe_open(path, "numpy")
        except (OSError, SafetensorError) as error:
            raise WeightsError(f"Cannot read {path} as safetensors: {error}") from error
        readers |= {name: partial(_from_file, file, name) for name in file.keys()}  # noqa: SIM118 - not a dict
    return readers


def _from_file(file: Any, name: str) -> Array:
    try:
        return np.asarray(file.get_tensor(name))
    except Exception as error:  # for a type that NumPy lacks, each release of safetensors raises another kind
        kind = file.get_slice(name).get_dtype()
        raise WeightsError(f"Cannot read {name}, which is in {kind}. Give the weights in f32, f16 or bf16.") from error


def _from_mapping(name: str, value: Any) -> Array:
    if getattr(value, "is_meta", False):
        raise WeightsError(f"{name} is on the meta device, so it has no values. Pass real weights.")
    try:
        return to_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise WeightsError(f"{name} is not a dense tensor: {error}") from error


def files(path: Path) -> list[Path]:
    """The safetensors files that `path` stands for."""
    if not path.is_dir():
        return [path]
    index = path / "model.safetensors.index.json"
    if index.exists():
        try:
            return [path / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise WeightsError(f"{index} is not a safetensors index: {error!r:.100}") from error
    found = [path / "model.safetensors"] if (path / "model.safetensors").exists() else list(path.glob("*.safetensors"))
    if len(found) != 1:
        raise WeightsError(f"{path} holds {len(found)} .safetensors files and no index. Name the file to use.")
    return found
