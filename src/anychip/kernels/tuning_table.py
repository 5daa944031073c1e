"""Tuning files: which configuration to use for a site. Each field has a wire name, and may be added with a default."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from anychip.core.records import replace
from anychip.core.target import Target
from anychip.errors import CompileError
from anychip.kernels import registry, sites
from anychip.support import codec
from anychip.support.files import replacing
from anychip.support.overwrites import check_kind

FORMAT = 2
USUAL = "usual"


class TuningRecord(Struct, frozen=True):
    """The configuration that won at one site on one target."""

    target: str = field(name="chip")
    version: int | None = field(name="version")  # of the kernel. The record is ignored once that changes.
    encoded_site: dict[str, Any] = field(name="site")
    config: str = field(name="config")  # or `USUAL`
    # The least and the most work that it is for, if not the site's whole band.
    reach: tuple[int, int] | None = field(name="reach", default=None)
    measured: dict[str, Any] = field(
        name="measured", default_factory=dict
    )  # for people: where, at what sizes, how long

    @staticmethod
    def of(site: sites.Site, target: Target, config: str) -> "TuningRecord":
        return TuningRecord(target.name, registry.version(site, target), sites.encode(site), config)

    @property
    def site(self) -> sites.Site | None:
        """The decoded site, or `None` if it has an op or a feature that this release lacks."""
        return sites.decode(self.encoded_site)

    def is_current(self, target: Target) -> bool:
        site = self.site
        return self.target == target.name and site is not None and self.version == registry.version(site, target)


class _Header(Struct):
    format: int = field(name="format")


class _File(_Header):
    records: list[TuningRecord] = field(name="entries")


def _from_format_1(found: Any) -> Any:
    """Convert a file.

    Format 1 has a hash of the kernels' text in place of a version. Those kernels are now version 1 of each.
    """
    return found | {"entries": [record | {"version": 1} for record in found["entries"]]}


def _key(target: str, encoded_site: dict[str, Any]) -> str:
    return json.dumps([target, encoded_site], sort_keys=True)


class TuningTable:
    """Tuning records by target and site. Of two for one site, the later counts."""

    def __init__(self, records: Iterable[TuningRecord] = ()):
        self._records: dict[str, TuningRecord] = {}
        bands = set[sites.Band]()
        for record in records:
            if site := record.site:  # a default may have been written or left out
                record = replace(record, encoded_site=sites.encode(site))
                bands |= {site.band} if isinstance(site, sites.Banded) and site.band else set()
            self._records[_key(record.target, record.encoded_site)] = record
        self._bands = sorted(bands, key=lambda band: (band.max_work or math.inf, -band.above))  # inner ones first

    @property
    def records(self) -> list[TuningRecord]:
        return list(self._records.values())

    def outdated(self, target: Target) -> list[TuningRecord]:
        """The records that are for `target`, but for other kernels than this release has."""
        return [record for record in self.records if record.target == target.name and not record.is_current(target)]

    def choices(self, site: sites.Site, target: Target) -> list[tuple[sites.Site, str | None]]:
        """The site and its configuration, or the parts of its band where a record reaches only some of that."""
        record = self._record(site, target) if self._records else None
        if not (record and record.reach and isinstance(site, sites.Banded) and site.band):
            return [(site, record.config if record else None)]
        minimum, maximum = record.reach
        cuts = (
            (sites.Band(0, minimum - 1), None),
            (sites.Band(minimum - 1, maximum), record.config),
            (sites.Band(maximum), None),
        )
        return [(replace(site, band=band), config) for cut, config in cuts if (band := site.band.shared_with(cut))]

    def _record(self, site: sites.Site, target: Target) -> TuningRecord | None:
        """The record for a site.

        A record serves the bands within its own, so a file outlasts a finer division. One without serves all.
        """
        forms = [site]
        if isinstance(site, sites.Banded) and site.band:
            around = [band for band in self._bands if band.shared_with(site.band) == site.band]
            forms = [replace(site, band=band) for band in (*around, None)]
        found = (self._records.get(_key(target.name, sites.encode(form))) for form in forms)
        return next((record for record in found if record and record.is_current(target)), None)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "TuningTable":
        try:
            found = codec.parse(Path(path).read_bytes())  # `json` detects the encoding, and drops a byte-order mark
            written = codec.convert(_Header, found).format
            if written > FORMAT:
                raise CompileError(f"{path} is a tuning file of format {written}. Upgrade anychip.")
            records = codec.convert(_File, _from_format_1(found) if written == 1 else found).records
            if not all(0 < record.reach[0] <= record.reach[1] < 2**31 for record in records if record.reach):
                raise ValueError("an entry's reach is not a range of sizes")
            return TuningTable(records)
        except OSError as error:
            raise CompileError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, TypeError, KeyError) as error:
            raise CompileError(
                f"{path} is not a tuning file ({error!r:.100}). Make one with `anychip tune`."
            ) from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file atomically, with a line for each record."""
        check_kind(path, ".json")
        lines = b",\n".join(map(codec.encode, self.records))
        with replacing(Path(path), CompileError) as file:
            file.write(b'{"format": %d, "entries": [\n%b\n]}\n' % (FORMAT, lines))
