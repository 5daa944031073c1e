import pytest

from anychip.runtime import devices


@pytest.fixture(autouse=True)
def vulkan_driver():
    """A missing driver is a failure: skipping would leave a whole backend untested without anyone noticing."""
    found = devices.find("vulkan")
    assert not isinstance(found, str), f"{found} scripts/setup installs one."
