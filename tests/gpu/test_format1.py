"""The files that release 0.1.0 wrote give its answers on a card."""

import pytest
from cases import format1


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.backends(*backends)) for name, backends in format1.DEVICES.items()]
)
def test_answers(name, device):
    format1.assert_answers(name, device)
