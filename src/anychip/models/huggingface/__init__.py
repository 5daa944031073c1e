"""Models of transformers, sentence-transformers and timm, from a folder or the Hub."""

import sys


def is_transformers(model: object) -> bool:
    """Whether it is a `PreTrainedModel`. It does not import transformers, which is slow."""
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(model, transformers.PreTrainedModel)
