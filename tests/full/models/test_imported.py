"""Programs that another tool exported reach the kernels that the module itself does."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers.harness import CPU, assert_same, kernels
from torch import nn

import anychip

AXES = {0: torch.export.Dim("batch", max=99), 1: torch.export.Dim("length", max=99)}
pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.LayerNorm(32), nn.GELU()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        for tensor in self.norm.parameters():
            tensor.data.uniform_(0.5, 2)

    def forward(self, x, keep):
        y = self.norm(x)
        q, k, v = (layer(y).view(*x.shape[:2], 4, 8).transpose(1, 2) for layer in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(q, k, v, keep[:, None, None])
        return self.act(self.out(y.transpose(1, 2).flatten(2)))


def example(batch, length):
    return torch.randn(batch, length, 32), torch.arange(length) <= torch.arange(batch)[:, None] * 3


def export(module, path):
    inputs = example(3, 7)
    if path.suffix == ".pt2":
        program = torch.export.export(module, inputs, dynamic_shapes=(AXES, AXES))
        return torch.export.save(program.run_decompositions() if path.stem == "core" else program, path)
    names = ["x", "keep"]
    if path.stem == "dynamo":
        return torch.onnx.export(module, inputs, path, input_names=names, dynamic_shapes=(AXES, AXES), verbose=False)
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(module, inputs, path, input_names=names, dynamic_axes=axes, dynamo=False, opset_version=14)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=64)


@pytest.mark.parametrize("name", ["plain.pt2", "core.pt2", "dynamo.onnx", "external.onnx"])
def test_kernels_and_results(tmp_path, name):
    module = Block().eval()
    export(module, path := tmp_path / name)
    artifact = anychip.compile(path, targets=CPU)
    assert kernels(artifact) == ["vector.norm", "vector.matmul", "vector.flash_attention", "vector.matmul"]
    assert not artifact.main.module(CPU).notes and artifact.main.program.precision == "f32"
    model = anychip.load(artifact)
    for inputs in (example(5, 40), example(1, 2)):
        assert_same(model(*inputs), module(*inputs).detach())
    if name == "external.onnx":
        (tmp_path / "weights.bin").write_bytes(b"short")
        with pytest.raises(anychip.CompileError, match=r"weights\.bin is cut short"):
            anychip.compile(path, targets=CPU)
