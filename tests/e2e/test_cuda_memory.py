"""Threads and memory on CUDA, through IREE's own driver. NVIDIA's is a stand-in, which counts what is held."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from e2e.test_replay import folder  # noqa: F401
from helpers.fake_cuda import counter, in_a_process

import anychip


def load():
    return anychip.load("model.anychip", "cuda", check=False)


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def every_step_may_be_on_another_thread():
    on_a_new_thread(load).close()
    held, model = counter("bytes_held").value, on_a_new_thread(load)
    for rows in (3, 3, 500):
        assert on_a_new_thread(partial(model, np.zeros(rows, int)))[0].shape == (rows, 64)
    on_a_new_thread(model.reset)
    on_a_new_thread(model.close)
    assert counter("bytes_held").value == held


def varied_calls_free_each_buffer_once():
    model, sizes = load(), [*range(1, 300)] * 2
    model(np.zeros(400, int))
    held = counter("bytes_held").value
    with ThreadPoolExecutor(16) as pool:
        assert [*pool.map(lambda rows: len(model(np.zeros(rows, int))[0]), sizes)] == sizes
    assert counter("second_frees").value == 0 and counter("bytes_held").value < 2 * held


def a_repeated_call_allocates_nothing():
    model, counts = load(), []
    for _ in range(4):
        model(np.zeros(9, int))
        counts.append(counter("allocations").value)
    assert counts[1] == counts[3]


def large_blocks_are_given_up_for_a_new_shape():
    from anychip.runtime import buffer_growth

    model, buffer_growth.KEPT = load(), 1 << 20
    for rows in (40000, 40000):
        model(np.zeros(rows, int))
    held = counter("bytes_held").value
    model(np.zeros(3, int))
    assert counter("bytes_held").value < held - 3 * 40000 * 64 * 2


def a_full_card_is_an_error_that_the_model_outlives():
    model, ids = load(), np.zeros(40000, int)
    for _ in range(2):  # IREE's call, and then a replay
        counter("bytes_there").value = counter("bytes_held").value + 2 * ids.nbytes
        with pytest.raises(anychip.DeviceError, match="free memory there"):
            model(ids)
        counter("bytes_there").value = 1 << 40
        assert len(model(ids)[0]) == len(ids)
    counter("bytes_there").value = 0
    with pytest.raises(anychip.DeviceError, match="free memory there"):
        load()


def irees_cache_still_frees_a_buffer_twice():
    from anychip.core.records import replace
    from anychip.targets.cuda.device import CudaDevice
    from anychip.targets.rocm.device import RocmDevice

    CudaDevice.driver = replace(CudaDevice.driver, allocators=RocmDevice.driver.allocators)
    (model := load())(np.zeros(9, int))
    model._executor.memory.trim()
    assert counter("second_frees").value


CHECKS = [
    every_step_may_be_on_another_thread,
    varied_calls_free_each_buffer_once,
    a_repeated_call_allocates_nothing,
    large_blocks_are_given_up_for_a_new_shape,
    a_full_card_is_an_error_that_the_model_outlives,
    irees_cache_still_frees_a_buffer_twice,
]


@pytest.mark.parametrize("check", CHECKS)
def test_on_cuda(folder, check):  # noqa: F811
    assert in_a_process(folder, __file__, check.__name__) == "holds\n"


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("holds")
