"""Treat a model on an NVIDIA card roughly: many threads, too little memory, huge results, and no tidy end.

python scripts/matrix/hardship.py build DIR                                 # with the compiler
python scripts/matrix/hardship.py run DIR [CHECK ...] [--device vulkan]     # on the GPU machine, with nvidia-ml-py
"""

import argparse
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from memory import held

import anychip

TOKENS, WIDTH = 100, 1 << 16  # so that each id gives 256 KiB
EXAMPLE = Path(__file__).parents[2] / "examples" / "extensions.py"


def wide() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(TOKENS, 32), torch.nn.GELU(), torch.nn.Linear(32, WIDTH))


def build(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shapes = ({0: torch.export.Dim("count")},)
    anychip.compile(wide(), torch.arange(3), None, shapes, "cuda,vulkan").save(folder / "wide", weights=False)
    anychip.compile(f"{EXAMPLE}:model", targets="cuda,vulkan", extensions=[EXAMPLE]).save(folder / "extended")


class Bench:
    def __init__(self, folder: Path, device: str):
        self.folder, self.device, module = folder, device, wide()
        self._weights, self._answers = module.state_dict(), module(torch.arange(TOKENS)).detach().numpy()

    def load(self) -> anychip.Model:
        return anychip.load(self.folder / "wide", self.device, self._weights, check=False)

    def ids(self, count: int, as_tensor: bool = False) -> Any:
        ids = np.arange(count) * 7 % TOKENS
        return torch.from_numpy(ids).cuda() if as_tensor and self.device == "cuda" else ids

    def assert_right(self, result: Any) -> None:
        """Of a long result, some rows all along it."""
        rows = np.unique(np.linspace(0, len(result) - 1, 64).astype(int))
        found = result[rows].cpu().numpy() if isinstance(result, torch.Tensor) else result[rows]
        np.testing.assert_allclose(found, self._answers[self.ids(len(result))[rows]], atol=1e-4)


def elsewhere(function: Callable[..., Any], *arguments: Any) -> Any:
    """On a thread that has never used the card."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def megabytes() -> int:
    return held() >> 20


def threads(bench: Bench) -> str:
    model = elsewhere(bench.load)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda n: bench.assert_right(model(bench.ids(1 + n % 11, n % 3 == 0))), range(400)))
    kept = [model(bench.ids(count, True)) for count in (20, 20, 20)]
    elsewhere(model.close)
    for result in kept:
        bench.assert_right(result)
    return "400 calls from 16 threads are right, and results outlive their model"


def results(bench: Bench) -> str:
    model, used = bench.load(), []
    for count in range(1000, 980, -1):
        elsewhere([model(bench.ids(count, True))].clear)
        used.append(megabytes())
    assert used[-1] <= used[1], used
    return f"{used[1]} MiB after 2 results of 250 MiB were dropped on other threads, and {used[-1]} after 20"


def loads(bench: Bench) -> str:
    used = []
    for number in range(1, 201):
        with bench.load() as model:
            for _ in range(2):
                bench.assert_right(model(bench.ids(5)))
            used += [megabytes()] if number % 40 == 0 else []
    assert used[-1] <= used[0] + 8, used  # one model's weights
    return f"{used[0]} MiB at the 40th load, and {used[-1]} at the 200th"


def exhaustion(bench: Bench) -> str:
    model = bench.load()
    for as_tensor in (False, True):
        with np.testing.assert_raises(anychip.DeviceError) as caught:
            model(bench.ids(1 << 21, as_tensor))
        with np.testing.assert_raises(anychip.InputError):
            model(bench.ids(3, as_tensor) + TOKENS)
        bench.assert_right(model(bench.ids(3, as_tensor)))
    return f"the model works after: {caught.exception}"


def large(bench: Bench) -> str:
    """Past 2 GiB, 4 GiB and 2**31 elements, a result is right or refused."""
    model, outcomes = bench.load(), []
    for count in (9_000, 17_000, 33_000):
        try:
            bench.assert_right(model(bench.ids(count, True)))
            outcomes.append(f"{count / 4096:.1f} GiB is right")
        except anychip.DeviceError as error:
            outcomes.append(f"{count / 4096:.1f} GiB is refused: {error}")
    bench.assert_right(model(bench.ids(3)))
    return "; ".join(outcomes)


def extension(bench: Bench) -> str:
    model = anychip.load(bench.folder / "extended", bench.device)
    assert model.status != "unchecked"
    return model.status


def untidy(bench: Bench) -> str:
    sys.left_open = model = bench.load()
    sys.left_over = [model(bench.ids(4, True)) for _ in range(3)]
    threading.Thread(target=lambda held: threading.Event().wait(), args=[bench.load()], daemon=True).start()
    return "the process ends quietly with models open"


CHECKS = {check.__name__: check for check in (threads, results, loads, exhaustion, large, extension, untidy)}


def run_apart(folder: Path, device: str, name: str) -> bool:
    """In a process of its own, which must also end well, and print no warning."""
    command = [sys.executable, __file__, "check", folder, name, "--device", device]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    failure = f" FAILED with status {done.returncode}\n{done.stderr}" if done.returncode or done.stderr else ""
    print(f"{name} on {device}: {done.stdout.strip()}{failure}", flush=True)
    return not failure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("half", choices=["build", "run", "check"], help="check is run, in this process")
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="*", default=list(CHECKS), help=", ".join(CHECKS))
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if options.half == "run":
        with ThreadPoolExecutor(4) as pool:
            return int(
                not all([*pool.map(lambda name: run_apart(options.folder, options.device, name), options.checks)])
            )
    if options.half == "build":
        build(options.folder)
    else:
        for name in options.checks:
            print(CHECKS[name](Bench(options.folder, options.device)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
