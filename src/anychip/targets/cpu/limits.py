"""What some threads of the processor can do at most, as far as NumPy shows it."""

import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from anychip.runtime.device import Limits

_BYTES, _SIDE = 1 << 27, 1536


def measure(threads: int, cores: int) -> Limits:
    """NumPy's matmul takes all the `cores`, so its rate is scaled. f16 is multiplied as f32."""
    source, target = (np.array_split(np.ones(_BYTES, np.uint8), threads) for _ in range(2))
    with ThreadPoolExecutor(threads) as pool:
        copying = min(timeit.repeat(lambda: list(pool.map(np.copyto, target, source)), number=1, repeat=3))
    square = np.ones((_SIDE, _SIDE), np.float32)
    rate = 2 * _SIDE**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=3)) * min(threads / cores, 1)
    return Limits(2 * _BYTES / copying, dict.fromkeys(("f32", "f16"), rate))
