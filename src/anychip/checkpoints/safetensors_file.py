"""A safetensors file, whose float tensors are read by several threads."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from anychip.artifact.storage.sections import OpenFile
from anychip.core.dtypes import FLOATS, NUMPY, Array
from anychip.errors import ArtifactError, WeightsError
from anychip.support.files import stamp


class SafetensorsFile:
    """An open file. safetensors validates it, but its own reads, as of 0.8, hold the GIL and use one core."""

    def __init__(self, path: Path):
        from safetensors import SafetensorError, safe_open

        self._path, self._stamp = path.absolute(), stamp(path)
        try:
            self._library: Any = safe_open(path, "numpy", backend="pread")  # a mapped file that is cut short kills us
            with path.open("rb") as file:
                self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self._file, self._start = OpenFile(file, path), file.tell()
        except (OSError, ValueError, SafetensorError) as error:
            raise WeightsError(f"Cannot read {path} as safetensors: {error}") from error
        self.names: list[str] = self._library.keys()

    def read(self, name: str) -> Array:
        kind, shape, (start, end) = (self._header[name][key] for key in ("dtype", "shape", "data_offsets"))
        try:
            if kind.lower() in FLOATS:
                return self._file.read(self._start + start, end - start).view(NUMPY[kind.lower()]).reshape(shape)
            return np.asarray(self._library.get_tensor(name))
        except ArtifactError as error:
            raise WeightsError(str(error)) from error
        except Exception as error:  # for a type that NumPy lacks, each release of safetensors raises another kind
            message = f"Cannot read {name}, which is in {kind}. Give the weights in f32, f16 or bf16."
            raise WeightsError(message) from error
        finally:
            if stamp(self._path) != self._stamp:
                raise WeightsError(f"{self._path} was written over while it was being read. Load the model again.")
