import os
import sys

import pytest

from anychip.runtime import devices, opening


@pytest.fixture(autouse=True)
def vulkan_driver():
    """A missing driver is a failure: skipping would leave a whole backend untested without anyone noticing."""
    found = devices.find("vulkan")
    assert not isinstance(found, str), f"{found} scripts/setup installs one."


@pytest.fixture(autouse=True)
def quiet_queues():
    """Mesa 22 spins while IREE waits on a queue. Those two threads would take most of a small machine."""
    create = opening._create

    def quietly(device, threads):
        if not (device.emulated and sys.platform == "linux"):
            return create(device, threads)
        before = set(os.listdir("/proc/self/task"))
        made = create(device, threads)
        for thread in sorted(map(int, set(os.listdir("/proc/self/task")) - before))[-2:]:
            os.setpriority(os.PRIO_PROCESS, thread, max(os.getpriority(os.PRIO_PROCESS, 0), 12))
        return made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "_create", quietly)
        yield
