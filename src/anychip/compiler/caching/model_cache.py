"""Skip a whole compile if nothing that it reads has changed. That is known only for models in files."""

import json
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from anychip.artifact import Artifact
from anychip.artifact.artifact import WEIGHT
from anychip.artifact.storage import spilling
from anychip.compiler.caching import cache
from anychip.compiler.options import Options
from anychip.errors import WeightsError
from anychip.runtime.weight_store import WeightStore
from anychip.support.progress import announce, log
from anychip.targets import devices, parse_targets, registry


def recalled(model: Any, options: Options, make: Callable[[], Artifact]) -> Artifact:
    """The cached artifact for `model` and `options`, or else the result of `make`."""
    revision, calibration, key = options.revision, options.calibration, options.cache_key()
    if key is None or (before := _sources(model, revision, calibration)) is None:
        return make()
    targets = parse_targets(options.targets)
    # Another device would be checked by the compile.
    backends = sorted({target.backend for target in targets})
    checkers = [device.description for backend in backends for device in devices.usable(backend)]
    checkers += map(registry.identity, backends)
    name = cache.key(os.fspath(model), before, [target.name for target in targets], checkers, key)
    if found := _read(name, os.fspath(model), revision):
        log.info("Nothing has changed, so this is the result of an earlier compile.")
        return found
    warnings = _Warnings()
    log.addFilter(warnings)
    try:
        artifact = make()
    finally:
        log.removeFilter(warnings)
    quiet = log.isEnabledFor(logging.WARNING) and not warnings.seen  # a repeat could not warn
    if quiet and _sources(model, revision, calibration) == before:
        _write(name, artifact)
    return artifact


def _write(name: str, artifact: Artifact) -> None:
    """Cache an artifact. Large weights are left out, and their checksums kept."""
    if artifact.size() <= cache.LIMIT // 4:
        cache.write_artifact(name, artifact)
        return
    bare = artifact.without_weights()
    left_out = {key: section.checksum for key, section in artifact.sections.items() if key not in bare.sections}
    cache.write_artifact(f"{name}-bare", bare)
    cache.write(f"{name}-checksums", json.dumps([artifact.size(WEIGHT), left_out]).encode())


def _read(name: str, model: str, revision: str | None) -> Artifact | None:
    if whole := cache.read_artifact(name):
        return whole
    if not (listing := cache.read(f"{name}-checksums")) or not (bare := cache.read_artifact(f"{name}-bare")):
        return None
    size, checksums = json.loads(listing)
    weights = [key.removeprefix(WEIGHT) for key in checksums]
    if not bare.weights.keys() >= {*weights}:  # only a backend can make its baked code again
        return None
    try:
        parameters = WeightStore(bare, model if Path(model).exists() else _snapshot(model, revision)[0].parent)
        makers = [partial(parameters.stored, weight) for weight in weights]
        with announce("Packing the weights"):
            made = dict(zip(checksums, spilling.sections(makers, size), strict=True))
    except WeightsError:  # they were calibrated, or are not in safetensors
        return None
    same = all(section.checksum == checksums[key] for key, section in made.items())
    return Artifact(bare.manifest, {**bare.sections, **made}) if same else None


class _Warnings(logging.Filter):
    seen = False

    def filter(self, record: logging.LogRecord) -> bool:
        self.seen |= record.levelno >= logging.WARNING
        return True


def _sources(model: Any, revision: str | None, calibration: Any) -> object:
    """A value that changes whenever the model's files do, or `None` if there is no such thing."""
    if not isinstance(model, str | os.PathLike) or not isinstance(calibration, str | os.PathLike | None):
        return None
    try:
        files = _files(Path(model)) if Path(model).exists() else _snapshot(os.fspath(model), revision)
        files += [] if calibration is None else _within(Path(calibration))
        found = [(os.path.abspath(file), file.stat()) for file in files]
    except Exception:  # the compile says what is wrong
        return None
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found]


def _files(model: Path) -> list[Path]:
    if model.suffix.lower() == ".onnx":
        from anychip.models.onnx.reading import external_files, homes

        beside = [file for folder in homes(model) if (folder / "config.json").exists() for file in _within(folder)]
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


def _snapshot(name: str, revision: str | None) -> list[Path]:
    """The path of a Hugging Face model's config holds the commit of all its files."""
    from huggingface_hub import hf_hub_download

    return [Path(hf_hub_download(name, "config.json", revision=revision))]
