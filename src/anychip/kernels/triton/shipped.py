"""The configurations that were measured on an H100 to beat the estimate's choice."""

import functools
import json
from pathlib import Path

from anychip.core.records import replace
from anychip.kernels import sites
from anychip.kernels.tuning_table import TuningTable

TABLE = Path(__file__).with_name("h100.json")


def choice(site: sites.Site) -> str | None:
    return _choices().get(_key(site))


@functools.cache
def _choices() -> dict[str, str]:
    """The measured configuration of each site.

    Unlike a user's, these records outlive a change to the kernels, since they are released together.
    """
    return {_key(site): record.config for record in TuningTable.read(TABLE).records if (site := record.site)}


def _key(site: sites.Site) -> str:
    """A record serves both 16-bit types, and whatever a dynamic size is a multiple of."""
    sizes = {name: sites.Size(size.value) for name, size in site.sizes.items()}
    return json.dumps(sites.encode(replace(site, dtype=site.dtype.replace("bf16", "f16"), sizes=sizes)), sort_keys=True)
