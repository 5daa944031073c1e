"""The `.anychip` file and its manifest."""

from anychip.artifact.artifact import Artifact

__all__ = ["Artifact"]
