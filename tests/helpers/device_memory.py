"""The memory that this process holds on a device."""

import gc
import os
import resource
from pathlib import Path

import torch

from anychip.targets import devices
from helpers.on_demand import backend_of


def held(device):
    """In bytes, without torch's spare blocks. A card must be NVIDIA's, and needs nvidia-ml-py."""
    gc.collect()
    if device == "cpu" or devices.usable(backend_of(device))[0].emulated:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    import pynvml

    torch.cuda.empty_cache()
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(int(device.partition(":")[2] or 0))
    users = [*pynvml.nvmlDeviceGetComputeRunningProcesses(card), *pynvml.nvmlDeviceGetGraphicsRunningProcesses(card)]
    return max(user.usedGpuMemory for user in users if user.pid == os.getpid())
