import gc
import logging
import os
import typing

import pytest
import torch

from anychip.lowering import compiler

os.environ.setdefault("GALLIVM_PERF", "nopt")  # lavapipe would spend longer optimising a shader than running it


def pytest_collection_finish():
    gc.freeze()  # what the imports made is not searched again
    gc.set_threshold(50_000)
    # pytest listens to each logger that does not propagate, and torch formats every graph for a listener to this one.
    logging.getLogger("torch.__trace").propagate = True
    # Every export evaluates thousands of annotations there, and only this `Callable` remembers them.
    torch._ops.Callable = typing.Callable


@pytest.fixture(scope="session", autouse=True)
def no_real_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MESA_SHADER_CACHE_DIR", str(tmp_path_factory.mktemp("shaders")))  # tests share many
        yield


@pytest.fixture(scope="session", autouse=True)
def one_thread_for_each_compiler():
    """With a test on every core, the compiler's threads would only wait for each other."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "--mlir-disable-threading"))
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test starts from one seed, and with no memory of earlier compiles or of which devices were checked."""
    torch.manual_seed(0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
