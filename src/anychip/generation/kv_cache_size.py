"""The size of the KV cache in pages, and so the longest sequence that it can hold."""

from collections.abc import Sequence

from anychip.core.paging import PAGE
from anychip.core.sizes import ceil_div
from anychip.errors import InputError
from anychip.runtime.device import Device

_MODEST, _FOR_ONE_SEQUENCE = 1 << 28, 1 << 30  # bytes, where memory is shared with everything else
_SHARE, _RESERVE = 0.9, 1 << 29  # of a GPU's free memory; and the bytes of that which a step's own values get
_EMULATED_PAGES = 512  # lavapipe's buffers are small, and its loops short


def size_kv_cache(
    device: Device,
    layer_bytes: Sequence[int],
    max_length: int | None,
    wanted: int | None,
    given: int | None,
    sequences: int,
) -> tuple[int, int]:
    """The KV cache's pages, and the longest sequence in tokens.

    `max_length` is the model's limit, and `wanted` and `given` are the user's length and bytes.
    """
    if wanted and max_length and wanted > max_length:
        raise InputError(f"max_model_len is {wanted}, but the model has positions for only {max_length} tokens.")
    page_bytes, length = sum(layer_bytes), wanted or max_length or 1 << 17
    one = ceil_div(length, PAGE)
    if given:
        pages = given // page_bytes
    elif free := device.free_bytes():
        pages = min(int(free * _SHARE - min(_RESERVE, free / 4)) // page_bytes, one * sequences)
    else:
        pages = min(max(_MODEST // page_bytes, min(one, _FOR_ONE_SEQUENCE // page_bytes)), one * sequences)
        pages = max(min(pages, _EMULATED_PAGES) if device.emulated else pages, one if wanted else 1)
    pages = min(pages, min(device.max_cache_bytes, device.max_buffer_bytes()) // max(layer_bytes) - 1)
    if pages < (one if wanted else 1):
        raise InputError(
            f"A cache of {max(pages, 0) * PAGE} tokens cannot hold a sequence of {wanted or PAGE}, which takes"
            f" {(one if wanted else 1) * page_bytes} bytes. Raise kv_cache_bytes, or lower max_model_len."
        )
    return pages, min(length, pages * PAGE)
