"""A model bears rough use: many threads, many loads, too little memory, huge results, and no tidy end.

Each check has an interpreter of its own, which must also exit well and print no warning.
"""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import suites
from helpers.device_memory import held
from helpers.harness import DYNAMIC

import anychip

TOKENS, WIDTH = 100, 1 << 16  # so that each id gives 256 KiB
EXAMPLE = Path(__file__).parents[2] / "examples/extensions.py"


def module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(TOKENS, 32), torch.nn.GELU(), torch.nn.Linear(32, WIDTH))


class Wide:
    def __init__(self, path, device):
        self.path, self.device, eager = path, device, module()
        self._weights, self._answers = eager.state_dict(), eager(torch.arange(TOKENS)).detach().numpy()

    def load(self):
        return anychip.load(self.path, self.device, self._weights, check=False)

    def ids(self, count, as_tensor=False):
        ids = np.arange(count) * 7 % TOKENS
        return torch.from_numpy(ids).to(suites.place(self.device)) if as_tensor else ids

    def assert_right(self, result):
        """Of a long result, some rows all along it."""
        rows = np.unique(np.linspace(0, len(result) - 1, 64).astype(int))
        found = result[rows].cpu().numpy() if isinstance(result, torch.Tensor) else result[rows]
        np.testing.assert_allclose(found, self._answers[self.ids(len(result))[rows]], atol=1e-4)


def elsewhere(function):
    """On a thread that has never used the device."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def many_threads(wide):
    model = elsewhere(wide.load)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda n: wide.assert_right(model(wide.ids(1 + n % 11, n % 3 == 0))), range(400)))
    kept = [model(wide.ids(20, True)) for _ in range(3)]
    elsewhere(model.close)
    for result in kept:
        wide.assert_right(result)


def results_dropped_on_other_threads(wide):
    model, used = wide.load(), []
    for count in range(1000, 980, -1):
        elsewhere([model(wide.ids(count, True))].clear)
        used.append(held(wide.device) >> 20)
    assert used[-1] <= used[1], used


def many_loads(wide):
    used = []
    for number in range(1, 201):
        with wide.load() as model:
            for _ in range(2):
                wide.assert_right(model(wide.ids(5)))
            used += [held(wide.device) >> 20] if number % 40 == 0 else []
    assert used[-1] <= used[0] + 8, used  # one model's weights


def too_little_memory(wide):
    model = wide.load()
    for as_tensor in (False, True):
        with pytest.raises(anychip.DeviceError):
            model(wide.ids(1 << 21, as_tensor))
        with pytest.raises(anychip.InputError):
            model(wide.ids(3, as_tensor) + TOKENS)
        wide.assert_right(model(wide.ids(3, as_tensor)))


def huge_results(wide):
    """Past 2 GiB, 4 GiB and 2**31 elements, a result is right or refused."""
    model = wide.load()
    for count in (9_000, 17_000, 33_000):
        try:
            wide.assert_right(model(wide.ids(count, True)))
        except anychip.DeviceError as error:
            print(f"{count / 4096:.1f} GiB is refused: {error}")
    wide.assert_right(model(wide.ids(3)))


def models_left_open(wide):
    sys.left_open = model = wide.load()
    sys.left_over = [model(wide.ids(4, True)) for _ in range(3)]
    threading.Thread(target=lambda _: threading.Event().wait(), args=[wide.load()], daemon=True).start()


CHECKS = [many_threads, results_dropped_on_other_threads, many_loads, too_little_memory, models_left_open]


@pytest.mark.parametrize("check", [*CHECKS, pytest.param(huge_results, marks=pytest.mark.large)])
def test_hardship(check, device, built):
    path = built("wide", lambda targets: anychip.compile(module(), torch.arange(3), None, ({0: DYNAMIC},), targets))
    command = [sys.executable, "-m", "gpu.test_hardship", check.__name__, path, device]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


def test_a_users_kernel_passes_its_check(device, built):
    path = built("extended", lambda to: anychip.compile(f"{EXAMPLE}:model", targets=to, extensions=[EXAMPLE]), True)
    assert anychip.load(path, device).status.startswith("checked")


if __name__ == "__main__":
    globals()[sys.argv[1]](Wide(*sys.argv[2:]))
