"""Child processes start reliably beside other threads."""

import os
from concurrent.futures import ThreadPoolExecutor

from anychip.support import processes


def test_a_child_starts_while_the_environment_changes(monkeypatch):
    """Triton sets and clears variables for each kernel, while other threads start iree-compile."""
    monkeypatch.setenv("KEPT", "1")
    names = [f"CHANGING_{n}" for n in range(50)]
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(lambda: {processes.run(["/bin/sh", "-c", "echo $KEPT"]).stdout for _ in range(60)})
        while not starting.done():
            os.environ.update(dict.fromkeys(names, "1"))
            for name in names:
                del os.environ[name]
    assert starting.result() == {b"1\n"}
