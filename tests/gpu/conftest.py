"""Tests for a GPU, in two halves, since its machine may have no compiler.

build$ pytest tests/gpu --build DIR    # writes the files that the chosen tests need, without weights
gpu$   pytest tests/gpu --files DIR    # runs them, with seeded weights

With neither option a test does both. Each runs in a forked process, so that a crash or a hang fails only that test.
"""

import os
from functools import partial
from pathlib import Path

import pytest
from helpers import amd_emulator, isolation, on_demand

isolation.prepare()

DEVICES = "cuda,vulkan"


class Built(BaseException):
    """Ends a test under `--build`, once its file exists."""


def pytest_configure(config):
    if config.option.emulate:
        chips = config.option.emulate.split(",")
        os.environ.update(amd_emulator.environment(amd_emulator.built(config), chips))
        config.option.device = ",".join(f"rocm:{ordinal}" for ordinal in range(len(chips)))
        config.option.targets = ",".join(f"rocm:{chip}" for chip in chips)


def pytest_generate_tests(metafunc):
    if metafunc.config.option.build and metafunc.config.option.files:
        raise pytest.UsageError("Give --build on the machine with the compiler, and --files on the other.")
    on_demand.parametrize_devices(metafunc, DEVICES)


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests that are for other devices, and under `--build` those that need no file."""

    def is_wanted(item):
        needed = not config.option.build or "built" in item.fixturenames
        needed &= not (config.option.emulate and item.get_closest_marker("large"))
        devices, own = (
            on_demand.chosen_devices(item, DEVICES),
            item.callspec.params if hasattr(item, "callspec") else {},
        )
        suits = own["device"] in devices if "device" in own else devices  # a parameter may have its own mark
        return Path(__file__).parent not in item.path.parents or (needed and suits)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def built(request, built_once):
    """`built(name, compile)` gives the path of the file that `compile(targets)` makes, once for a whole run.

    A test calls it once, before it uses a device. Tests that share a name must be for the same backends.
    """
    options, devices = request.config.option, on_demand.chosen_devices(request.node, DEVICES)

    def get(name, compile, weights=False):
        file = f"{name}.anychip"
        if options.files:
            assert (options.files / file).exists(), f"{options.files} has no {file}. Make it with --build."
            return options.files / file

        def write(folder):
            path = (options.build or folder) / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # a failure must not leave an older one to be run
            compile(on_demand.targets_for(request.config, devices)).save(path, weights=weights)

        path = built_once(name, write) / file
        if options.build:
            raise Built
        return path

    return get


def _on_the_emulator(test):
    test()
    amd_emulator.assert_clean()


def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    test, options, failure = partial(pyfuncitem.obj, **arguments), pyfuncitem.config.option, None
    patience = pyfuncitem.get_closest_marker("patience", pytest.mark.patience(1).mark).args[0]
    test = partial(_on_the_emulator, test) if options.emulate else test
    try:
        test() if options.build else isolation.forked(test, patience * options.case_timeout)
    except Built:
        pyfuncitem.user_properties.append(("built", True))
    except (isolation.Crash, isolation.Failure) as error:
        failure = str(error)
    if failure:
        pytest.fail(failure, pytrace=False)
    return True


def pytest_report_teststatus(report):
    """A test whose file is built has not passed yet."""
    if report.when == "call" and report.passed and ("built", True) in map(tuple, report.user_properties):
        return "built", "b", "BUILT"
    return None
