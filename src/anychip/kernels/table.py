"""Tuning files: which configuration to use for a site. A field may be added, with a default, but not changed."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.kernels import sites
from anychip.support.files import replacing
from anychip.support.overwrites import check_kind
from anychip.targets import Target

FORMAT = 1
USUAL = "usual"


@dataclass(frozen=True)
class Entry:
    chip: str  # a target's name
    source: str  # a hash of the kernels' source; the entry is ignored once that changes
    site: dict[str, Any]  # the op, its dtype and its shape
    config: str  # or `USUAL`
    measured: dict[str, Any] = field(default_factory=dict)  # for people: where, at what sizes, and how long
    reach: list[int] | None = None  # the least and the most work that it is for, if not the site's whole band

    @property
    def key(self) -> str:
        return json.dumps([self.chip, self.source, self.site], sort_keys=True)

    @property
    def band(self) -> sites.Band | None:
        match self.site.get("band"):
            case {"above": int(above), "most": int() | None as most}:
                return sites.Band(above, most)
        return None


@functools.cache
def _hash(folder: str) -> str:
    files = sorted((Path(__file__).parent / folder).rglob("*.py"))
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()[:16]


def source_hash(target: Target) -> str:
    return _hash("triton/sources" if target.triton else "vector")


def entry_for(site: sites.Site, target: Target, config: str = "") -> Entry:
    return Entry(target.name, source_hash(target), sites.encode(site), config)


class Table:
    """Of two entries for one site, the later counts."""

    def __init__(self, entries: Iterable[Entry] = ()):
        self._entries = {entry.key: entry for entry in entries}
        bands = {band for entry in self._entries.values() if (band := entry.band)}
        self._bands = sorted(bands, key=lambda band: (band.most or math.inf, -band.above))  # inner ones first

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def choices(self, site: sites.Site, target: Target) -> list[tuple[sites.Site, str | None]]:
        """The site and its configuration, or the parts of its band where an entry reaches only some of that."""
        entry = self._entry(site, target)
        if not (entry and entry.reach and isinstance(site, sites.Banded) and site.band):
            return [(site, entry.config if entry else None)]
        least, most = entry.reach
        cuts = (sites.Band(0, least - 1), None), (sites.Band(least - 1, most), entry.config), (sites.Band(most), None)
        return [(replace(site, band=band), config) for cut, config in cuts if (band := site.band.shared_with(cut))]

    def _entry(self, site: sites.Site, target: Target) -> Entry | None:
        """An entry serves the bands within its own, so a file outlasts a finer division. One without serves all."""
        forms = [site]
        if isinstance(site, sites.Banded) and site.band:
            around = [band for band in self._bands if band.shared_with(site.band) == site.band]
            forms = [replace(site, band=band) for band in (*around, None)]
        found = (self._entries.get(entry_for(form, target).key) for form in forms if self._entries)
        return next(filter(None, found), None)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Table":
        try:
            found = json.loads(Path(path).read_bytes())  # which detects the encoding, and drops a byte-order mark
            if found["format"] > FORMAT:
                raise CompileError(f"{path} is a tuning file of format {found['format']}. Upgrade anychip.")
            kinds = {"chip": str, "source": str, "site": dict, "config": str}
            if not all(isinstance(entry[name], kind) for entry in found["entries"] for name, kind in kinds.items()):
                raise TypeError("an entry has a field of the wrong type")
            for least, most in (entry["reach"] for entry in found["entries"] if entry.get("reach") is not None):
                if not (type(least) is type(most) is int and 0 < least <= most < 2**31):
                    raise ValueError("an entry's reach is not a range of sizes")
            known = (*kinds, "measured", "reach")
            return Table(Entry(**{name: entry[name] for name in known if name in entry}) for entry in found["entries"])
        except OSError as error:
            raise CompileError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise CompileError(
                f"{path} is not a tuning file ({error!r:.100}). Make one with `anychip tune`."
            ) from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Atomically, with a line for each entry."""
        check_kind(path, ".json")
        lines = ",\n".join(json.dumps(asdict(entry)) for entry in self.entries)
        with replacing(Path(path), CompileError) as file:
            file.write(f'{{"format": {FORMAT}, "entries": [\n{lines}\n]}}\n'.encode())
