"""Keep a large model's packed weights on disk, so that a compile does not hold the model twice."""

import mmap
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from anychip.artifact.storage.sections import Section
from anychip.core.dtypes import Array
from anychip.support.files import cache_folder
from anychip.support.progress import log
from anychip.weights.layouts import ALIGNMENT

LARGE = 1 << 28  # bytes


def sections(makers: Sequence[Callable[[], Array]], size: int) -> list[Section]:
    """Sections for the arrays that `makers` give, about `size` bytes in all. Large ones are spilled to disk."""
    if size >= LARGE:
        try:
            return _spilled(makers)
        except OSError as error:
            log.info("The packed weights stay in memory, since the cache folder cannot take them: %s", error.strerror)
    return [Section.of(make()) for make in makers]


def _spilled(makers: Sequence[Callable[[], Array]]) -> list[Section]:
    extents = []
    with tempfile.TemporaryFile(dir=cache_folder("weights")) as file:  # the usual folder may be in memory
        for make in makers:
            section = Section.of(make())
            file.write(bytes(-file.tell() % ALIGNMENT))
            extents.append((slice(file.tell(), file.tell() + section.data.size), section.checksum))
            file.write(section.data.data)
        file.flush()
        whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return [Section(whole[extent], checksum) for extent, checksum in extents]


@contextmanager
def bounded(held: Iterable[Section]) -> Iterator[None]:
    """Bound the memory of one pass over spilled sections.

    Pages are handed back as it goes, and are mapped again if they are needed.
    """
    maps = {id(each): each for section in held if (each := section.mapping) and len(each) >= LARGE}.values()
    if not maps or not hasattr(mmap, "MADV_DONTNEED"):
        yield
        return
    done = threading.Event()

    def release() -> None:
        last = False
        while not last:
            last = done.wait(0.03)
            for each in maps:
                each.madvise(mmap.MADV_DONTNEED)

    (thread := threading.Thread(target=release, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
