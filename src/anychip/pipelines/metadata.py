"""Read what the compile wrote down about a model's inputs and outputs."""

from typing import TypeVar

from anychip.artifact import Artifact
from anychip.artifact.container import damaged
from anychip.support import codec

T = TypeVar("T")


def noted(artifact: Artifact, name: str, kind: type[T]) -> T | None:
    text = artifact.manifest.metadata.get(name)
    try:
        return None if text is None else codec.decode(kind, text.encode())
    except ValueError as error:
        raise damaged(artifact, f"its note on {name} is malformed: {error}") from error
