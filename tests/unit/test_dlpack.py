import numpy as np
import pytest
import torch

from anychip.runtime.interop.dlpack import Capsule


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(torch.bool, "bool"), (torch.bfloat16, "bf16"), (torch.uint8, "u8"), (torch.float8_e4m3fn, "DLPack type 10/8")],
)
def test_types_and_strides(dtype, name):
    tensor = torch.zeros(3, 1, 4, dtype=dtype)
    read = Capsule(tensor.__dlpack__())
    assert (read.dtype, read.shape, read.address, read.nbytes) == (name, (3, 1, 4), tensor.data_ptr(), tensor.nbytes)
    assert [Capsule(x.__dlpack__()).is_dense for x in (tensor.transpose(0, 1), tensor[..., :2])] == [True, False]


def test_a_copy_is_never_faked():
    array = np.arange(3.0)
    assert np.shares_memory(np.from_dlpack(Capsule(array.__dlpack__())), array)
    with pytest.raises(BufferError):
        np.from_dlpack(Capsule(array.__dlpack__()), copy=True)
