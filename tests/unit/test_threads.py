"""Which threads a call goes to."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from anychip.targets.cpu import inlining


class Timed:
    """A session whose calls take the time that their argument gives for it."""

    now = 0.0

    def __init__(self, name):
        self.name = name

    def call(self, seconds):
        Timed.now += seconds[self.name]
        return self.name


@pytest.mark.parametrize(
    ("pooled", "alone", "expected"),
    [(90e-6, 20e-6, "PPPAAAAA"), (300e-6, 400e-6, "PPPAAAPP"), (1e-3, 1e-6, "PPPPPPPP")],
)
def test_each_shape_goes_where_it_is_quickest(monkeypatch, pooled, alone, expected):
    monkeypatch.setattr(inlining, "perf_counter", lambda: Timed.now)
    chooser = inlining.InlinePolicy(Timed("P"), lambda: Timed("A"))
    assert "".join(chooser.call("small", {"P": pooled, "A": alone}) for _ in expected) == expected
    assert chooser.call("other", {"P": pooled}) == "P"


def test_a_thread_with_a_small_stack_keeps_to_the_workers():
    chooser, seconds = inlining.InlinePolicy(Timed("P"), lambda: Timed("A")), {"P": 0, "A": 0}
    usual = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert {pool.submit(chooser.call, "small", seconds).result() for _ in range(8)} == {"P"}
    finally:
        threading.stack_size(usual)
