"""The files that a compile reads, which neither its result nor its dump may replace."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anychip.artifact import Artifact
from anychip.errors import ArtifactError, CompileError
from anychip.overwrites import Inputs, Location, absolute, check_outputs, identity, is_output

_DUMPED = ("*/[0-9][0-9]-*.mlir", "*/loops.mlir", "*/kernels/*", "*/iree/*")  # in a dump's folder, and in its step/


@dataclass(frozen=True)
class CompileInputs(Inputs):
    """With those that a model leads to, which are looked for only when a file is about to be replaced."""

    onnx: Path | None = None
    hub_id: str | None = None
    script: Path | None = None  # Python, which may read any file

    def files(self) -> Iterator[tuple[Path, Path | None]]:
        yield from super().files()
        with suppress(CompileError, ImportError):  # the compile says what is wrong
            yield from Inputs(self._implied()).files()

    def _implied(self) -> tuple[Path, ...]:
        if self.onnx:
            from anychip.models.onnx.reading import external_files, homes

            return absolute(*external_files(self.onnx), *(x for x in homes(self.onnx) if (x / "config.json").exists()))
        if self.hub_id:
            from huggingface_hub import constants

            return absolute(Path(constants.HF_HUB_CACHE, "--".join(["models", *self.hub_id.split("/")])))
        return ()

    def protect(self, output: Location, suffix: str = ".anychip") -> None:
        super().protect(output, suffix)
        if self.script and os.path.isfile(output) and os.path.getsize(output) and not is_output(output, suffix):
            raise ArtifactError(
                f"Cannot write {output}: it is not an anychip file, and {self.script.name} may read it."
                " Choose another name, or delete it first."
            )

    def check(self, dump: Location | None, output: Location | None = None, weights: bool = True) -> None:
        """Refuses a dump or an output that would lose something, before the work starts."""
        check_outputs(self, (output, ".anychip"))
        if output is not None and not weights and self.compiled:
            Artifact.open(self.compiled).without_weights().protect_weights(output)
        if dump is None:
            return
        folder = Path(os.path.realpath(dump))
        if output is not None and _is_taken(Path(os.path.realpath(output)), folder):
            raise ArtifactError(f"Cannot write {output}: the dump in {dump} needs that name. Choose another.")
        earlier = {file for home in (folder, folder / "step") for pattern in _DUMPED for file in home.glob(pattern)}
        if not (replaced := {identity(file): file for file in earlier if file.exists()}):
            return
        kept = [file for file, through in self.files() if not (through and file in earlier)]
        for file in (*kept, *absolute(self.compiled)):
            if found := replaced.get(identity(file)):
                raise ArtifactError(f"Cannot dump into {dump}: {found} is the input {file}. Choose another folder.")


def of_compile(model: Any, *others: Any, extensions: Any = ()) -> CompileInputs:
    """From the arguments of `anychip.compile`. `others` are those that may name a file or a folder."""
    scripts = absolute(*_flat(extensions))
    compiled = onnx = hub_id = None
    if isinstance(model, Artifact):
        compiled, others = model.inputs.compiled, (*others, *model.inputs.paths)
    elif not isinstance(model, str | os.PathLike):
        others += (getattr(model, "name_or_path", None),)  # where transformers loaded it from
    elif factory := re.fullmatch(r"(.+\.py):\w+", os.fspath(model)):
        scripts = (*absolute(factory[1]), *scripts)
    elif not os.path.exists(model):
        hub_id = os.fspath(model)
    elif Path(model).suffix == ".anychip":
        (compiled,) = absolute(model)
    else:
        others += (model,)
        onnx = Path(model).absolute() if Path(model).suffix.lower() == ".onnx" else None
    return CompileInputs((*absolute(*others), *scripts), compiled, onnx, hub_id, next(iter(scripts), None))


def _flat(given: Any) -> list[Any]:
    return [leaf for each in given for leaf in _flat(each)] if isinstance(given, list | tuple) else [given]


def _is_taken(path: Path, dump: Path) -> bool:
    if dump.is_relative_to(path):
        return True
    if not path.is_relative_to(dump):
        return False
    return any(path.relative_to(dump).match(pattern) for pattern in _DUMPED)
