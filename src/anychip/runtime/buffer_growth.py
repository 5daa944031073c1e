"""When a buffer that is kept between calls grows, and when it is given up."""

KEPT = 1 << 28  # bytes. A larger buffer is given up once a call needs much less.


def with_room(need: int) -> int:
    """The size to allocate, so that needs that creep up do not each cost an allocation."""
    return need + min(need // 4, KEPT) + 64


def is_oversized(size: int, need: int) -> bool:
    return size > KEPT and size > 4 * need
