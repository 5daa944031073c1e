"""A file as it is with a folder's weights: with that folder's labels, and its settings for generating."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anychip.artifact.artifact import Artifact
from anychip.weights.checkpoints import Checkpoint, folder_of, read_settings


def adopted(artifact: Artifact, checkpoint: Checkpoint | None) -> Artifact:
    if (folder := folder_of(checkpoint)) is None:
        return artifact
    manifest, config = artifact.manifest, read_settings(folder / "config.json")
    notes = dict(manifest.metadata)
    if config and "labels" in notes:
        notes |= _labels(config)
    return replace(artifact, manifest=replace(manifest, metadata=notes))


def _labels(config: Mapping[str, Any]) -> dict[str, str]:
    names = config.get("id2label") or dict(enumerate(config.get("label_names") or ()))
    return {"labels": json.dumps(names, ensure_ascii=False)}
