"""Named arrays in NumPy's .npz format, without pickle."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from anychip.core.dtypes import NUMPY, Array
from anychip.errors import InputError
from anychip.support.files import replacing

_RAW_BF16 = np.dtype("V2")  # what NumPy writes for bf16, which it has no name for


def read(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name)) for name in archive.namelist()
            }
    except Exception as error:  # zipfile, zlib and NumPy each have kinds of their own
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Write it with numpy.savez(file, name=array, ...).") from error
    return {name: array.view(NUMPY["bf16"]) if array.dtype == _RAW_BF16 else array for name, array in arrays.items()}


def write(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    with replacing(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.view(_RAW_BF16) if array.dtype == NUMPY["bf16"] else array)
