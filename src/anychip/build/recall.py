"""Skip a whole compile if nothing that it reads has changed. That is known only for models in files."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from anychip.artifact import Artifact
from anychip.build import cache
from anychip.progress import log
from anychip.runtime import devices
from anychip.targets import Target


def recalled(
    model: Any, calibration: Any, targets: Sequence[Target], options: object, make: Callable[[], Artifact]
) -> Artifact:
    """`options` are the other plain values that `make` depends on."""
    if (before := _sources(model, calibration)) is None:
        return make()
    # Another device would be checked by the compile.
    backends = sorted({target.backend for target in targets})
    checkers = [device.description for backend in backends for device in devices.usable(backend)]
    name = cache.key(os.fspath(model), before, [target.name for target in targets], checkers, options)
    if found := cache.read_artifact(name):
        log.info("Nothing has changed, so this is the result of an earlier compile.")
        return found
    warnings = _Warnings()
    log.addFilter(warnings)
    try:
        artifact = make()
    finally:
        log.removeFilter(warnings)
    quiet = log.isEnabledFor(logging.WARNING) and not warnings.seen  # a repeat could not warn
    if quiet and _sources(model, calibration) == before:
        cache.write_artifact(name, artifact)
    return artifact


class _Warnings(logging.Filter):
    seen = False

    def filter(self, record: logging.LogRecord) -> bool:
        self.seen |= record.levelno >= logging.WARNING
        return True


def _sources(model: Any, calibration: Any) -> object:
    """What changes whenever the files do, or `None` if there is no such thing."""
    if not isinstance(model, str | os.PathLike) or not isinstance(calibration, str | os.PathLike | None):
        return None
    try:
        files = _files(Path(model)) if Path(model).exists() else _snapshot(os.fspath(model))
        files += [] if calibration is None else _within(Path(calibration))
        found = [(os.path.abspath(file), file.stat()) for file in files]
    except Exception:  # the compile says what is wrong
        return None
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found]


def _files(model: Path) -> list[Path]:
    if model.suffix.lower() == ".onnx":
        from anychip.models.onnx.reading import external_files

        home = model.absolute().parent
        folders = [home, *[home.parent] * (home.name == "onnx")]  # where a tokenizer and a config may be
        beside = [file for folder in folders if (folder / "config.json").exists() for file in _within(folder)]
        return [model, *external_files(model), *beside]
    (model if model.is_file() else model / "config.json").stat()
    return _within(model)


def _within(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = []
    for folder, inner, names in os.walk(path, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        found += [Path(folder, name) for name in sorted(names) if not name.endswith(".anychip")]
    return found


def _snapshot(name: str) -> list[Path]:
    """The path of a Hugging Face model's config holds the commit of all its files."""
    from huggingface_hub import hf_hub_download

    return [Path(hf_hub_download(name, "config.json"))]
