import fcntl
import functools
import gc
import logging
import os
import sys
import typing
from importlib.util import find_spec

import pytest
import torch
from helpers.compiler_runs import CompilerRuns
from helpers.harness import CPU
from helpers.on_demand import pytest_addoption  # noqa: F401
from helpers.spirv_val import valid_shaders  # noqa: F401

from anychip import compiler
from anychip.cli import main
from anychip.runtime.iree import opening
from anychip.targets import devices

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before a test, or an exporter that it uses, loads ONNX Runtime
os.environ.setdefault("GALLIVM_PERF", "nopt")  # lavapipe would spend longer optimising a shader than running it


def pytest_configure(config):
    if find_spec("iree.compiler") and not hasattr(config, "workerinput"):  # a machine for tests/gpu has no compiler
        config.pluginmanager.register(CompilerRuns())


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


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test starts from one seed, and with no memory of earlier compiles or of which devices were checked."""
    torch.manual_seed(0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def strict_compiles():
    """A fallback gives right answers, and so would hide the failure of the code under test."""
    lenient = compiler.compile

    @functools.wraps(lenient)
    def strict(*args, **options):
        return lenient(*args, **options | {"strict": True})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "compile", strict)
        yield lenient


@pytest.fixture(autouse=True)
def fallbacks(request, monkeypatch, strict_compiles):
    if request.node.get_closest_marker("falls_back"):
        monkeypatch.setattr(compiler, "compile", strict_compiles)


@pytest.fixture
def vulkan(monkeypatch):
    """A Vulkan driver. A missing one is a failure: skipping would leave a whole backend untested."""
    found = devices.find("vulkan")
    assert not isinstance(found, str), f"{found} scripts/setup installs one."
    create = opening._create

    def quietly(device, driver):
        """Mesa 22 spins while IREE waits on a queue. Those two threads would take most of a small machine."""
        if not (device.emulated and sys.platform == "linux"):
            return create(device, driver)
        before = set(os.listdir("/proc/self/task"))
        made = create(device, driver)
        for thread in sorted(map(int, set(os.listdir("/proc/self/task")) - before))[-2:]:
            os.setpriority(os.PRIO_PROCESS, thread, max(os.getpriority(os.PRIO_PROCESS, 0), 12))
        return made

    monkeypatch.setattr(opening, "_create", quietly)


@pytest.fixture
def metal():
    """An emulated Metal device, in place of any real one."""
    from helpers.metal import emulation

    with emulation():
        yield


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    """`built_once(name, build)` gives a folder that `build(folder)` has filled, once for all of a run's workers."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def get(name, build):
        folder, done = shared / f"shared-{name}", shared / f"shared-{name}.done"
        with open(shared / f"shared-{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                folder.mkdir(exist_ok=True)
                build(folder)
                done.touch()
        return folder

    return get


@pytest.fixture(scope="session")
def chat_model(built_once):
    """A small model with a tokenizer and a chat template, and its file."""
    from cases import language_models

    model = language_models.build("llama", vocab_size=300, max_position_embeddings=65536, eos_token_id=1)

    def build(folder):
        for part in (model, language_models.tokenizer()):
            part.save_pretrained(folder / "tiny")
        assert main(["compile", str(folder / "tiny"), "-t", CPU, "-o", str(folder / "tiny.anychip")]) == 0

    return model, built_once("chat", build) / "tiny.anychip"
