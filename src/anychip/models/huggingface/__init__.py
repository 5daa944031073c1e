"""Models of transformers, sentence-transformers and timm, from a folder or the Hub."""

import sys
from typing import Any


def is_transformers(model: object) -> bool:
    """Whether it is a `PreTrainedModel`. It does not import transformers, which is slow."""
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(model, transformers.PreTrainedModel)


def expert_layers(model: Any) -> list[Any]:
    """The parts of a module that have transformers' interface for experts."""
    return [part for part in model.modules() if hasattr(part, "_apply_gate") and hasattr(part, "is_transposed")]
