"""A file's settings for preprocessing texts and images, and for turning outputs into labels or an embedding."""

from typing import Annotated

from msgspec import Meta, Struct, field

from anychip.artifact.provenance import Provenance
from anychip.preprocessing.audio import LogMel
from anychip.preprocessing.images import ImageTransform
from anychip.preprocessing.tokenizer import TextSettings


class Head(Struct, frozen=True):
    """A model's task and labels, which say what its logits stand for."""

    task: str | None = field(name="task", default=None)  # "classify", "tag", "fill" or "continue"
    labels: dict[int, str] = field(name="labels", default_factory=dict)
    # From logits to scores: "softmax", "sigmoid", "tanh" or "raw", or else words for one that is not supported.
    activation: str = field(name="activation", default="softmax")
    mask_token: str = field(name="mask_token", default="")


class Pooling(Struct, frozen=True):
    """How hidden states become an embedding, in sentence-transformers' terms."""

    # Their vectors are joined. A module that is not supported is named here, in words.
    modes: Annotated[tuple[str, ...], Meta(min_length=1)] = field(name="modes", default=("mean",))
    include_prompt: bool = field(name="include_prompt", default=True)
    normalize: bool = field(name="normalize", default=False)
    truncate_dim: Annotated[int, Meta(gt=0)] | None = field(name="truncate_dim", default=None)
    similarity: str = field(name="similarity", default="cosine")


class Metadata(Struct, frozen=True):
    """A model's preprocessing, postprocessing and provenance."""

    head: Head = field(name="head", default_factory=Head)
    pooling: Pooling = field(name="pooling", default_factory=Pooling)
    text: TextSettings = field(name="text", default_factory=TextSettings)
    image: ImageTransform | None = field(name="image", default=None)
    audio: LogMel | None = field(name="audio", default=None)
    provenance: Provenance | None = field(name="provenance", default=None)  # format 1 has none
    # How the folder given as `weights=` differs from the file: in its tokenizer, and in any other step.
    other_tokenizer: str = field(name="other_tokenizer", default="")
    other_steps: str = field(name="other_steps", default="")
