"""How memory is divided among the groups of a cache."""

from types import SimpleNamespace

import pytest

import anychip
from anychip.core.paging import CacheGroup
from anychip.generation.kv_cache_size import default_limits, size_kv_cache

MB = 1 << 20
FULL, SLIDING, RECURRENT = CacheGroup("full", (0,)), CacheGroup("sliding", (1,), 128), CacheGroup("recurrent", (1,))


def sized(groups, page_bytes, free=0, length=1 << 18, wanted=None, given=None):
    limits = {"max_cache_bytes": 1 << 50, "max_buffer_bytes": lambda: 1 << 50}
    device = SimpleNamespace(free_bytes=lambda: free, emulated=False, **limits)
    layout = SimpleNamespace(groups=groups, page_bytes=[[size] for size in page_bytes])
    return size_kv_cache(device, layout, length, wanted, given, 256, 4096, 1)


def test_one_group_gets_all_that_its_sequences_can_use():
    assert sized([FULL], [MB], given=1000 * MB)[:2] == ([1000], 16_000)
    assert sized([FULL], [MB], 80_000 * MB, length=1024).pages == [64 * 256]
    assert sized([FULL], [MB], length=1024).pages == [256]


def test_a_window_takes_far_fewer_pages():
    (full, sliding), length, _ = sized([FULL, SLIDING], [MB, MB], given=20_000 * MB, length=8192)
    assert length == 8192 and full + sliding == 20_000 and sliding / 14 >= full // 128 > 100


@pytest.mark.parametrize("free", [0, 4000 * MB])
def test_a_long_context_leaves_states_for_other_sequences(free):
    (full, states), length, _ = sized([FULL, RECURRENT], [MB // 2, 20 * MB], free)
    assert states >= 16 and 16 * full >= length > 20_000


def test_a_cache_that_is_too_small_says_what_it_would_take():
    needed = sized([FULL, RECURRENT], [MB, 9 * MB], wanted=160).sequence_bytes
    assert sized([FULL, RECURRENT], [MB, 9 * MB], wanted=160, given=needed).pages == [10, 3]
    with pytest.raises(anychip.InputError, match=f"takes {needed} bytes"):
        sized([FULL, RECURRENT], [MB, 9 * MB], wanted=160, given=needed - 1)


@pytest.mark.parametrize(
    ("free", "page_bytes", "given", "tokens", "expected"),
    [
        (0, MB, None, 512, (256, 512)),
        (8_000 * MB, 2 * MB, None, 4096, (256, 4096)),
        (63_000 * MB, 2 * MB, None, 4096, (1024, 4096)),
        (70_000 * MB, MB, None, 4096, (2048, 8192)),
        (70_000 * MB, MB, 9_000 * MB, 4096, (512, 4096)),
        (12_000 * MB, MB // 100, None, 4096, (512, 4096)),  # more rows of logits would crowd the cache out
        (70_000 * MB, MB, None, 512, (256, 512)),
    ],
)
def test_the_default_limits_follow_the_memory(free, page_bytes, given, tokens, expected):
    device = SimpleNamespace(free_bytes=lambda: free, max_buffer_bytes=lambda: 1 << 50, max_batched_tokens=tokens)
    assert default_limits(device, SimpleNamespace(groups=[FULL], page_bytes=[[page_bytes]]), 128_256, given) == expected
