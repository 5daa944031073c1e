"""anychip's own reads of a safetensors file."""

import numpy as np
from safetensors.numpy import save_file

from anychip.checkpoints.safetensors_file import SafetensorsFile
from anychip.core.dtypes import NUMPY


def test_each_type_and_shape_reads_back(tmp_path):
    tensors = {
        f"{dtype} {shape}": np.asarray(np.random.default_rng(0).uniform(0, 99, shape)).astype(NUMPY[dtype])
        for dtype in ("bf16", "f16", "f32", "f64", "i64", "bool")
        for shape in ((), (0, 2), (3, 5))
    }
    save_file(tensors, tmp_path / "w.safetensors", {"format": "pt"})
    file = SafetensorsFile(tmp_path / "w.safetensors")
    assert sorted(file.names) == sorted(tensors)
    for name, tensor in tensors.items():
        assert (read := file.read(name)).dtype == tensor.dtype and np.array_equal(read, tensor), name
