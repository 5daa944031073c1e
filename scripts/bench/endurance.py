"""Whether memory stays flat over many calls and many loads, on Linux.

python scripts/bench/endurance.py minilm.anychip [--device cpu]
"""

import argparse
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import anychip


def state() -> str:
    gc.collect()
    status = dict(re.findall(r"(\w+):\s*(\d+)", Path("/proc/self/status").read_text()))
    files = len(list(Path("/proc/self/fd").iterdir()))
    return f"{int(status['VmRSS']) / 1024:.0f} MiB, {status['Threads']} threads, {files} open files"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help="of a model that takes input_ids")
    parser.add_argument("--device", default="cpu")
    options, random = parser.parse_args(), np.random.default_rng(0)
    calls = [random.integers(1000, size=(random.integers(1, 5), random.integers(1, 65))) for _ in range(10000)]

    def answer(ids: np.ndarray) -> int:
        return hash(b"".join(array.tobytes() for array in model(input_ids=ids).values()))

    with anychip.load(options.file, options.device) as model, ThreadPoolExecutor(16) as pool:
        alone = list(map(answer, calls[:1000]))
        for done in range(0, len(calls), 1000):
            together = list(pool.map(answer, calls[done : done + 1000]))
            assert done or together == alone, "16 threads give other results than one"
            print(f"{done + 1000} calls: {state()}", flush=True)
    for done in range(1, 201):
        with anychip.load(options.file, options.device) as model:
            assert answer(calls[done]) == alone[done]
        if done % 40 == 0 or done == 1:
            print(f"{done} loads: {state()}", flush=True)


if __name__ == "__main__":
    main()
