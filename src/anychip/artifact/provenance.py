"""A file's record of the model that it was compiled from, to tell whether other weights are that model's."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from anychip.core.records import replace


class ModelFamily(Struct, frozen=True):
    """The naming rules of a transformers class's checkpoints."""

    prefix: str = field(name="prefix")  # of the base model's names, in a model with a head
    headless: bool = field(name="headless")
    ignored: tuple[str, ...] = field(name="ignored", default=())  # regular expressions for names that it does not use


class Config(Struct, frozen=True):
    """A model's config. A nested setting is named by its path, as `text_config.hidden_act`."""

    settings: dict[str, Any] = field(name="settings")  # as the installed transformers spells them
    defaults: dict[str, Any] = field(name="defaults")  # what a setting is if a file leaves it out
    # As its own config.json spells them, if that gives these `settings`.
    saved: dict[str, Any] | None = field(name="saved", default=None)
    # What its code looks for in a config, though its class may not declare it.
    consulted: tuple[str, ...] = field(name="consulted", default=())
    idle: tuple[str, ...] = field(name="idle", default=())  # what other models' answers depend on, and not this one's

    def reads(self, path: str) -> bool:
        return path in self.defaults or not {*path.split(".")}.isdisjoint(self.consulted)

    def without_notes(self) -> "Config":
        """A copy with only the settings that the model reads.

        A config holds whatever its author put there, such as a command line or a token for a hub.
        """

        def read(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {path: value for path, value in settings.items() if self.reads(path)}

        return replace(self, settings=read(self.settings), saved=self.saved and read(self.saved))


class Provenance(Struct, frozen=True):
    """The architecture, config and preprocessing of the model that a file was compiled from."""

    architecture: str = field(name="architecture")  # the module's class
    unread: tuple[str, ...] = field(name="unread", default=())  # names in its `state_dict()` that no program reads
    extra_state: dict[str, str] = field(name="extra_state", default_factory=dict)  # digests, by name
    family: ModelFamily | None = field(name="family", default=None)
    config: Config | None = field(name="config", default=None)
    task: str | None = field(name="task", default=None)
    commit: str | None = field(name="commit", default=None)
    # What its folder says of texts and images.
    preprocessing: dict[str, Any] = field(name="preprocessing", default_factory=dict)
    image_defaults: dict[str, Any] = field(name="image_defaults", default_factory=dict)  # of its processor's class
