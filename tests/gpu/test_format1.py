"""The files that release 0.1.0 wrote give its answers on a card."""

import pytest
from cases import format1


@pytest.mark.parametrize("name", format1.names_on("cuda"))
def test_answers_on_cuda(name):
    format1.assert_answers(name, "cuda")
