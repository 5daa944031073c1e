"""A file's settings for preprocessing texts and images, and for turning outputs into labels or an embedding."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from anychip.artifact.provenance import Provenance
from anychip.preprocessing.audio import LogMel, Waveform
from anychip.preprocessing.ctc import CtcVocabulary
from anychip.preprocessing.images import ImageTransform
from anychip.preprocessing.regions import Detector, Segmenter
from anychip.preprocessing.tokenizer import TextSettings

LABELLED = ("classify", "tag", "detect", "segment")  # the tasks that have labels


class Head(Struct, frozen=True):
    """A model's task and labels, which say what its logits stand for."""

    task: str | None = field(name="task", default=None)  # "classify", "tag", "fill", "continue", "detect" or "segment"
    labels: dict[int, str] = field(name="labels", default_factory=dict)
    # From logits to scores: "softmax", "sigmoid", "tanh" or "raw", or else words for one that is not supported.
    activation: str = field(name="activation", default="softmax")
    mask_token: str = field(name="mask_token", default="")
    context_first: bool = field(name="context_first", default=False)  # before the question that it answers
    # An encoder-decoder's prefix and settings for each task, and the task that it was compiled for.
    task_specific_params: dict[str, dict[str, Any]] = field(name="task_specific_params", default_factory=dict)
    default_task: str | None = field(name="default_task", default=None)


class VectorLayer(Struct, frozen=True):
    """A sentence-transformers module that follows the pooling."""

    kind: Literal["Dense", "LayerNorm", "Normalize"] = field(name="kind")
    folder: str = field(name="folder", default="")  # within the model's
    shapes: dict[str, tuple[int, ...]] = field(name="shapes", default_factory=dict)  # of its weights
    activation: str = field(name="activation", default="Identity")  # the name of PyTorch's class
    residual: bool = field(name="residual", default=False)


class Pooling(Struct, frozen=True):
    """How hidden states become an embedding, in sentence-transformers' terms."""

    # Their vectors are joined. A module that is not supported is named here, in words.
    modes: Annotated[tuple[str, ...], Meta(min_length=1)] = field(name="modes", default=("mean",))
    include_prompt: bool = field(name="include_prompt", default=True)
    layers: tuple[VectorLayer, ...] = field(name="layers", default=())
    normalize: bool = field(name="normalize", default=False)  # after those
    truncate_dim: Annotated[int, Meta(gt=0)] | None = field(name="truncate_dim", default=None)
    similarity: str = field(name="similarity", default="cosine")


class Metadata(Struct, frozen=True):
    """A model's preprocessing, postprocessing and provenance."""

    head: Head = field(name="head", default_factory=Head)
    pooling: Pooling = field(name="pooling", default_factory=Pooling)
    text: TextSettings = field(name="text", default_factory=TextSettings)
    image: ImageTransform | None = field(name="image", default=None)
    audio: LogMel | None = field(name="audio", default=None)
    waveform: Waveform | None = field(name="waveform", default=None)
    ctc: CtcVocabulary | None = field(name="ctc", default=None)
    detector: Detector | None = field(name="detector", default=None)
    segmenter: Segmenter | None = field(name="segmenter", default=None)
    provenance: Provenance | None = field(name="provenance", default=None)  # format 1 has none
    # How the folder given as `weights=` differs from the file: in its tokenizer, and in any other step.
    other_tokenizer: str = field(name="other_tokenizer", default="")
    other_steps: str = field(name="other_steps", default="")
