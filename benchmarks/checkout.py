"""One checkout of anychip, and the files that it builds."""

import compileall
import hashlib
import os
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anychip
from benchmarks import ROOT
from benchmarks.worker import Worker


class File(NamedTuple):
    recipe: partial[anychip.Artifact]  # its arguments decide the file: plain values, or paths for their contents
    weights: bool = True
    baseline: bool = True  # whether a baseline builds it too


class Checkout:
    """It runs from a copy with bytecode, so that every checkout starts alike and an edit disturbs no run."""

    def __init__(self, source: Path, scratch: Path, files: Path):
        self._files, digest = files, hashlib.sha256()
        shutil.copytree(source / "anychip", scratch / "anychip", ignore=shutil.ignore_patterns("__pycache__"))
        for path in sorted(scratch.rglob("*.*")):
            digest.update(path.read_bytes())
        compileall.compile_dir(scratch, quiet=1)
        self.digest = digest.hexdigest()[:12]
        paths = filter(None, [str(scratch), str(ROOT), os.environ.get("PYTHONPATH")])
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}

    def built(self, name: str, file: File) -> Path:
        """It is built once for this source and this recipe."""
        arguments = [x.read_bytes() if isinstance(x, Path) else x for x in file.recipe.args]
        key = hashlib.sha256(repr([self.digest, arguments, file.recipe.keywords]).encode()).hexdigest()[:12]
        if not (path := self._files / f"{name}.{key}.anychip").exists():
            print(f"Building {path}", flush=True)
            self._files.mkdir(parents=True, exist_ok=True)
            with closing(Worker(self.environment)) as worker:
                worker.run(_save, file, path)
            for stale in {*self._files.glob(f"{name}.{'?' * len(key)}.anychip")} - {path}:
                stale.unlink()
        return path


def _save(file: File, path: Path) -> None:
    file.recipe().save(path, weights=file.weights)
