"""The files of a Hugging Face model: a folder, or an id at one commit. A failed fetch is never a missing file."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from anychip.checkpoints.preprocessing import SENTENCEPIECE
from anychip.checkpoints.unexpected_keys import ADAPTER_ADVICE
from anychip.errors import RefusalError

_VOCABULARIES = ("vocab.txt", "vocab.json", *SENTENCEPIECE)
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
# Tokenizers name their other files as they like.
_TOKENIZER_PATTERNS = ("*.txt", "*.model", "*.spm", "*.tiktoken", "*.codes", "*vocab*.json", "tekken.json", "*.jinja")
_NO_LISTING = (400, 403, 404, 405, 501)
_ADVICE = "Try again, or give a folder with all its files."


@dataclass(frozen=True)
class Repository:
    """A model's folder, or its snapshot on the Hub."""

    name: str  # as the user gave it
    folder: Path  # for an id, its snapshot in Hugging Face's cache, which has only what has been fetched
    commit: str | None = None  # `None` for a folder
    listing: frozenset[str] | None = None  # all the files of that commit, if the hub has listed them

    def file(self, name: str) -> Path | None:
        """A file's path, fetched if need be. `None` only if the model has no such file."""
        path = self.folder / name
        if path.is_file():
            return path
        if self.commit is None:
            if path.is_symlink():
                raise RefusalError(f"{path} is a link to a file that is gone. Fetch {name} again.")
            return None
        if self.listing is not None and name not in self.listing:
            return None
        import huggingface_hub as hub

        if hub.try_to_load_from_cache(self.name, name, revision=self.commit) is hub._CACHED_NO_EXIST:
            return None
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.commit))
        except Exception as error:
            if self.listing is None and isinstance(error, hub.errors.RemoteEntryNotFoundError):
                return None
            raise RefusalError(f"Cannot fetch {name} of {self.name}: {_reason(error)}\n{_ADVICE}") from error

    def json(self, name: str) -> Any:
        """A JSON file's contents. `None` only if the model has no such file."""
        if (path := self.file(name)) is None:
            return None
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise RefusalError(f"Cannot read {name} of {self.name} as JSON: {error}") from error

    def matching(self, *patterns: str) -> list[str]:
        """The names of files, where `*` stands for no slash. Of an id with no listing, only those that are fetched."""
        if self.listing is None:
            return sorted({path.relative_to(self.folder).as_posix() for p in patterns for path in self.folder.glob(p)})
        return sorted({n for n in self.listing for p in patterns if fnmatch(n, p) and n.count("/") == p.count("/")})

    def tokenizer_folder(self) -> Path | None:
        """A folder with every file of the tokenizer, or `None` if the model has no vocabulary."""
        if not self.file("tokenizer.json"):
            if not any(self.file(name) for name in _VOCABULARIES):
                return None
            if self.file("vocab.json"):
                self.file("merges.txt")
        for name in (*_TOKENIZER_SETTINGS, *self.matching(*_TOKENIZER_PATTERNS, "additional_chat_templates/*.jinja")):
            self.file(name)
        return self.folder

    def processor_folder(self) -> Path | None:
        """A folder with the settings of the image processor, or `None` if the model has none."""
        found = [self.file(name) for name in ("preprocessor_config.json", "processor_config.json")]
        return self.folder if any(found) else None


def locate(name: str, revision: str | None = None) -> Repository:
    """Find a folder or an id.

    `revision` is a branch, a tag or a commit. With no network, an id is at the commit that was last fetched.
    """
    if Path(name).is_dir():
        return Repository(name, Path(name))
    import huggingface_hub as hub

    try:
        folder = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent
    except Exception as error:
        at = f" at the revision {revision}" if revision else ""
        if _is_adapter(name, revision):
            raise RefusalError(f"{name}{at} is an adapter, and not a whole model. {ADAPTER_ADVICE}") from error
        raise RefusalError(f"Cannot load {name}{at} as a Hugging Face id or folder: {_reason(error)}") from error
    return Repository(name, folder, folder.name, _listing(name, folder.name))


def of(model: Any) -> Repository | None:
    """The repository that a module was loaded from, or `None` if it was built in memory or its folder is gone."""
    if isinstance(known := getattr(model, "loaded_from", None), Repository):
        return known
    name = str(getattr(model, "name_or_path", ""))
    if name and Path(name).is_dir():
        return locate(name)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return None
    import huggingface_hub as hub

    try:
        return locate(name, _cached_commit(name))
    except RefusalError as error:
        cause = error.__cause__
        unknown = isinstance(cause, hub.errors.RepositoryNotFoundError | hub.errors.HFValidationError)
        if unknown and not isinstance(cause, hub.errors.GatedRepoError):
            return None
        raise


def _cached_commit(name: str) -> str | None:
    """The commit of a module which transformers loaded. The branch may have moved since, or never have been fetched."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(name, "config.json"), str):
        return Path(cached).parent.name
    folder = Path(hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    configs = list(folder.glob("snapshots/*/config.json"))
    if len(configs) > 1:
        raise RefusalError(f"Cannot tell which revision of {name} the module is from. Compile the id with revision=.")
    return configs[0].parent.name if configs else None


def _listing(name: str, commit: str) -> frozenset[str] | None:
    """The names of an id's files. `None` offline, and from a mirror that lists nothing. Each file is then asked for."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with suppress(Exception):  # the hub's cache keeps this list, but its client hides why it could not get one
        with disable_progress_bars():
            hub.snapshot_download(name, revision=commit, allow_patterns="config.json")
        return frozenset(file.path for file in hub.get_cached_repo_tree(name, revision=commit))
    try:
        return frozenset(hub.list_repo_files(name, revision=commit))
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, hub.errors.OfflineModeIsEnabled) or status in _NO_LISTING:
            return None
        raise RefusalError(f"Cannot list the files of {name}: {_reason(error)}\n{_ADVICE}") from error


def _is_adapter(name: str, revision: str | None) -> bool:
    import huggingface_hub as hub

    with suppress(Exception):  # this only improves a message
        return {"adapter_config.json", "config.json"} & {*hub.list_repo_files(name, revision=revision)} == {
            "adapter_config.json"
        }
    return False


def _reason(error: BaseException) -> str:
    """The cause of a failed request.

    The hub's client wraps a timeout or a status in an error that speaks only of its cache.
    """
    if isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())[:300] or type(error).__name__
