"""The Hexagon plug-in on Qualcomm's emulator. Install it first: pip install --editable plugins/hexagon"""

import pytest

from anychip.targets import devices


@pytest.fixture(scope="session", autouse=True)
def emulator():
    found = devices.find("npu")
    assert not isinstance(found, str), found
