"""Each family reaches the shared IR with its heavy ops fused, and a simulation of that IR gives its answers."""

import re

import pytest
from cases import families
from helpers.harness import assert_simulates, without_code

UNFUSED = r"aten\.(?:linear|addmm|convolution|conv\dd|layer_norm|rms_norm|_?softmax|scaled_dot_product_attention)\b"
DYNAMIC = {"bert", "llama", "resnet"}  # an export with dynamic sizes is slow, so full/matrix has the others'


@pytest.mark.parametrize("name", families.NAMES)
def test_family(name):
    family = families.build(name)
    example = () if name in DYNAMIC else (None, family.calls[0], {})
    artifact = without_code(family.module, *example, generate=False)
    assert bool(artifact.main.signature.symbols) == (name in DYNAMIC)
    text = artifact.program(artifact.main).mlir
    assert re.search(r'"anychip\.(linear|convolution)"', text) and not re.findall(UNFUSED, text)
    assert_simulates(artifact, family.module)
