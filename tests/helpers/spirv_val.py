"""Run spirv-val on every Vulkan shader that a test compiles, if the variable SPIRV_VAL names that program."""

import os
import subprocess
from importlib.util import find_spec

import pytest

from anychip.artifact.iree_module import IreeModule


def complaints(code):
    """What spirv-val says of each invalid shader in a module's code."""
    found = {}
    for name, kernel in IreeModule(code).kernels().items():
        if kernel.entry_point:
            image = bytes(code[kernel.image_offset :][: kernel.image_size])
            command = [os.environ["SPIRV_VAL"], "--target-env", "vulkan1.3", "-"]
            # `exec` fails on the live environment if another thread is changing it.
            done = subprocess.run(command, input=image, capture_output=True, env={})
            found |= {name: done.stderr.decode()} if done.returncode else {}
    return found


@pytest.fixture(scope="session", autouse=True)
def valid_shaders():
    if "SPIRV_VAL" not in os.environ or not find_spec("iree.compiler"):
        yield
        return
    from anychip.lowering.iree import driver

    generate = driver._generate

    def validated(*args):
        code, plan = generate(*args)
        if found := complaints(code):
            pytest.fail(f"Invalid shaders: {found}")
        return code, plan

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_generate", validated)
        yield
