"""What a card can do at most: a copy's bandwidth, which is measured, and its peak rates of multiplying."""

from anychip.runtime.device import Limits
from anychip.targets.cuda import driver

_BYTES, _COPIES = 1 << 28, 5  # several times its cache
_CLOCK, _PROCESSORS = 13, 16  # attributes
# Operations of one processor in one cycle. On Hopper, an f32 product is three in TF32.
_RATES: dict[int, dict[str, float]] = {
    80: {"f32": 128, "tf32": 1024, "f16": 2048, "bf16": 2048, "int8": 4096},
    90: {"f32": 2048 / 3, "tf32": 2048, "f16": 4096, "bf16": 4096, "int8": 8192, "fp8": 8192},
}


def measure(ordinal: int) -> Limits | None:
    """`None` if the card has no room for the copy."""
    if driver.free_bytes(ordinal) < 4 * _BYTES:
        return None
    stream = driver.PER_THREAD_STREAM
    with driver.CurrentContext(ordinal):
        memory, events = driver.create("cuMemAlloc_v2", 2 * _BYTES), [driver.Event(ordinal, True) for _ in range(2)]
        try:
            for copies, event in zip((1, _COPIES), events, strict=True):
                for _ in range(copies):
                    driver.call("cuMemcpyDtoDAsync_v2", memory, memory + _BYTES, _BYTES, stream)
                event.record(stream)
            events[1].wait()
            seconds = events[1].milliseconds_since(events[0]) / 1e3
        finally:
            driver.call("cuMemFree_v2", memory)
    cycles = 1e3 * driver.attribute(ordinal, _CLOCK) * driver.attribute(ordinal, _PROCESSORS)
    rates = {name: rate * cycles for name, rate in _RATES.get(driver.architecture(ordinal), {}).items()}
    return Limits(2 * _COPIES * _BYTES / seconds, rates) if seconds else None
