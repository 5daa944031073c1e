"""What a file remembers of the model that it was compiled from, to tell whether other weights are that model's."""

from dataclasses import dataclass, field
from typing import Any

from anychip.weights.configs import Config
from anychip.weights.surplus import Family

KEY = "provenance"  # in the manifest's metadata


@dataclass(frozen=True)
class Provenance:
    architecture: str  # the module's class
    unread: tuple[str, ...] = ()  # names in its `state_dict()` that the program does not read
    extra_state: dict[str, str] = field(default_factory=dict)  # digests, by name
    family: Family | None = None
    config: Config | None = None
    task: str | None = None
    commit: str | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)  # what its folder says of texts and images
    image_defaults: dict[str, Any] = field(default_factory=dict)  # of its image processor's class
