"""A pytest plugin that counts the runs of iree-compile in each tier, and fails a tier that exceeds its budget.

IREE looks for its tools in IREE_TOOL_PATH first. A script there notes the current test and starts the real tool, so
the runs of every worker and of every subprocess are counted.
"""

import os
import shlex
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest

# One entry for one target takes 3 runs, or 4 for Vulkan, and its isolated ops may take as many again.
BUDGETS = {"unit": 0, "lowering": 0, "kernels": 20, "e2e": 165}
# With a test on every core, the compiler's threads would only wait for each other.
_SCRIPT = """#!/bin/sh
printf '%s\\n' "$PYTEST_CURRENT_TEST" >> {log}
exec {tool} "$@" ${{PYTEST_XDIST_WORKER:+--mlir-disable-threading}}
"""


class CompilerRuns:
    def __init__(self):
        from iree.compiler.tools.binaries import find_tool

        self._folder = Path(tempfile.mkdtemp(prefix="anychip-runs-"))
        self._log, script = self._folder / "log", self._folder / "iree-compile"
        self._log.touch()
        script.write_text(_SCRIPT.format(log=shlex.quote(str(self._log)), tool=shlex.quote(find_tool(script.name))))
        script.chmod(0o755)
        os.environ["IREE_TOOL_PATH"] = str(self._folder)

    def _by_tier(self):
        """For each tier, the runs of each of its files."""
        tiers = {}
        for line in self._log.read_text().splitlines():
            tier, _, file = line.partition("::")[0].removeprefix("tests/").partition("/")
            tiers.setdefault(tier, Counter())[file] += 1
        return tiers

    def _excesses(self):
        return [tier for tier, files in self._by_tier().items() if files.total() > BUDGETS.get(tier, files.total())]

    def pytest_sessionfinish(self, session):
        if self._excesses() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        tiers = self._by_tier()
        counts = ", ".join(f"{files.total()} in {tier}" for tier, files in sorted(tiers.items()))
        terminalreporter.line(f"Runs of iree-compile: {counts or 'none'}")
        for tier in self._excesses():
            files = ", ".join(f"{count} in {file}" for file, count in tiers[tier].most_common())
            advice = "Share a compiled file, or move a test to tests/full."
            terminalreporter.line(f"FAILED: tests/{tier} may have {BUDGETS[tier]}, and has {files}. {advice}", red=True)

    def pytest_unconfigure(self):
        shutil.rmtree(self._folder)
