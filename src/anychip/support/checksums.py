"""XXH3-128 checksums, in hex. They find damage and tell contents apart, but do not resist tampering."""

from collections.abc import Iterable

import xxhash

from anychip.core.dtypes import Array, as_bytes


def checksum(data: Array | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data if isinstance(data, bytes) else as_bytes(data).data)


def fingerprint(checksums: Iterable[str]) -> str:
    """One name for a whole set of weights, from the checksums of their row-major forms."""
    return checksum("".join(checksums).encode())
