"""Small models of three families agree with PyTorch. tests/checkpoints has the others, and real ones."""

import pytest
from helpers.hexagon import assert_family_agrees


@pytest.mark.parametrize("name", ["bert", "resnet", "llama"])
def test_family(name):
    assert_family_agrees(name)
