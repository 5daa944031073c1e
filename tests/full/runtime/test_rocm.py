"""A model on every AMD chip, and what anychip does around HIP. The GPUs are emulated, under IREE's own driver."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import format1
from helpers import amd_emulator

import anychip
from anychip.core.tolerances import TOLERANCES, difference
from anychip.runtime.interop import dlpack
from anychip.targets.rocm import buffers, hip
from anychip.targets.rocm.targets import TARGETS

CHIPS = [target.name.removeprefix("rocm:") for target in TARGETS]


@pytest.fixture(scope="module")
def folder(built_once):
    import torch  # which the checks' processes need not wait for
    from helpers.harness import Lambda, dynamic

    def block(ids, table, norm, qkv):
        x = table(ids)
        q, k, v = qkv(norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return x + torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    def build(folder):
        torch.manual_seed(0)
        parts = {"table": torch.nn.Embedding(50, 64), "norm": torch.nn.LayerNorm(64), "qkv": torch.nn.Linear(64, 192)}
        module, ids = Lambda(block, **parts), torch.randint(50, (3, 37))
        targets = [target.name for target in TARGETS]
        anychip.compile(module, (ids,), None, dynamic((0,)), targets, "f16").save(folder / "model.anychip")
        np.savez(folder / "call.npz", ids=ids.numpy(), answer=module(ids).numpy(force=True))

    return built_once("rocm", build)


def load(ordinal=1):
    return anychip.load("model.anychip", f"rocm:{ordinal}", check=False)


def warm():
    """A model that has nothing left to free, since a free waits for the whole card."""
    model = load()
    for _ in range(3):
        model(ids(2))
    return model


def ids(rows):
    return np.load("call.npz")["ids"][np.arange(rows) % 3]


def assert_right(result):
    answer = np.load("call.npz")["answer"][np.arange(len(result)) % 3]
    assert difference(result, answer).within(TOLERANCES["f16"])


def current_device():
    ordinal = ctypes.c_int()
    assert not amd_emulator.library().hipGetDevice(ctypes.byref(ordinal))
    return ordinal.value


class Foreign:
    """Another library's tensor on rocm:1. Its stream does nothing until something waits for it."""

    def __init__(self, array):
        self._hip, self._stream, self._host = amd_emulator.library(), ctypes.c_void_p(), array
        self._address = ctypes.c_void_p()
        with hip.selected(1):
            assert not self._hip.hipStreamCreate(ctypes.byref(self._stream))
            assert not self._hip.hipMalloc(ctypes.byref(self._address), ctypes.c_size_t(array.nbytes))
        self._queue_copy(self._address.value, array.ctypes.data, array.nbytes)

    def _queue_copy(self, target, source, size):
        assert not self._hip.hipMemcpyAsync(*map(ctypes.c_size_t, (target, source, size)), 4, self._stream)

    def queue_download(self, result):
        array = np.zeros(result.shape, np.float16)
        self._queue_copy(array.ctypes.data, result.address, array.nbytes)
        return array

    def wait(self):
        assert not self._hip.hipStreamSynchronize(self._stream)

    def __dlpack_device__(self):
        return dlpack.ROCM, 1

    def __dlpack__(self):
        capsule = self._host.__dlpack__()
        header = dlpack._Header.from_address(dlpack._pointer(capsule, b"dltensor"))
        header.data, header.device[:] = self._address.value, self.__dlpack_device__()
        return capsule


def every_chip_is_right():
    for ordinal, chip in enumerate(CHIPS):
        before = amd_emulator.count("launches")
        with anychip.load("model.anychip", f"rocm:{ordinal}") as model:
            assert model.target == f"rocm:{chip}" and model.status.startswith("checked")
            assert_right(model(ids(3)))
        assert amd_emulator.count("launches") > before


def a_file_of_format_1_is_right():
    format1.assert_answers("plain", f"rocm:{CHIPS.index('gfx942')}")


def the_callers_device_stays_selected():
    hip.select(2)
    model = load()
    assert current_device() == 2
    assert_right(model(ids(2)))
    assert model._executor.device.free_bytes() and current_device() == 2
    with pytest.raises(anychip.InputError):
        model(ids(2) + 50)
    model.close()
    assert current_device() == 2


def an_input_that_is_still_being_written_is_waited_for():
    model = warm()
    given = Foreign(ids(2))
    array = given.queue_download(_kept := model(given))
    given.wait()
    assert_right(array)


def a_result_that_is_still_being_read_is_not_reused():
    model = warm()
    given = Foreign(ids(2))
    array = given.queue_download(model(given))
    model(ids(2)[::-1])
    given.wait()
    assert_right(array)


def a_repeated_call_allocates_nothing():
    buffers.KEPT = 16  # before the driver is described, so that a few sizes fill its cache
    model = load()
    for rows in range(20, 2, -1):  # a workspace that grew would empty the cache
        model(ids(rows))
    for given in (ids(2), Foreign(ids(1))):
        counts = [(model(given), amd_emulator.count("allocations"))[1] for _ in range(4)]
        assert counts[1] == counts[3]


def calls_may_come_from_many_threads():
    model = load()
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(model, map(ids, [*range(1, 9)] * 2)):
            assert_right(result)


def run(folder, check, environment):
    variables = os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, __file__, check], env=variables, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    "check",
    [
        every_chip_is_right,
        a_file_of_format_1_is_right,
        the_callers_device_stays_selected,
        an_input_that_is_still_being_written_is_waited_for,
        a_result_that_is_still_being_read_is_not_reused,
        a_repeated_call_allocates_nothing,
        calls_may_come_from_many_threads,
    ],
)
def test_on_rocm(check, folder, pytestconfig):
    done = run(folder, check.__name__, amd_emulator.environment(amd_emulator.built(pytestconfig), CHIPS))
    assert (done.returncode, done.stdout) == (0, "holds\n"), done.stderr


def test_the_librarys_path_is_read_as_iree_reads_it(folder, pytestconfig, tmp_path):
    library = amd_emulator.built(pytestconfig) / "libamdhip64.so"
    command = [sys.executable, "-m", "anychip", "devices"]
    environment = os.environ | amd_emulator.environment(f"{tmp_path};file:{library}", ["gfx1151"])
    assert "Emulated GPU, gfx1151" in subprocess.check_output(command, env=environment, text=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    amd_emulator.assert_clean()
    print("holds")
