"""The tasks of a `Pipeline`."""

from anychip.artifact import Artifact
from anychip.errors import InputError
from anychip.pipelines.audio import AudioTask, CtcTask, WhisperTask
from anychip.pipelines.classification import Classification, ZeroShotClassification
from anychip.pipelines.images import ImageTask
from anychip.pipelines.language_modeling import FillMask, NextToken
from anychip.pipelines.question_answering import QuestionAnswering
from anychip.pipelines.regions import DetectionTask, SegmentationTask
from anychip.pipelines.task import Task
from anychip.pipelines.text_embedding import TextEmbedding
from anychip.pipelines.text_task import RawOutputs
from anychip.pipelines.text_to_text import TextToText
from anychip.pipelines.token_classification import TokenClassification
from anychip.pipelines.zero_shot_images import ZeroShotImageClassification

# The first that suits a call answers it.
TASKS: tuple[type[Task], ...] = (
    WhisperTask,
    CtcTask,
    AudioTask,
    DetectionTask,
    SegmentationTask,
    ZeroShotImageClassification,
    ImageTask,
    TextToText,
    ZeroShotClassification,
    Classification,
    TokenClassification,
    QuestionAnswering,
    FillMask,
    NextToken,
    TextEmbedding,
    RawOutputs,
)


def task_for(artifact: Artifact, given: frozenset[str]) -> type[Task]:
    """The task of a call. `given` names its inputs and options."""
    if given.isdisjoint(("text", "image", "audio")) or ("pair" in given and "text" not in given):
        raise InputError("Give a text, an image or audio.")
    if task := next((task for task in TASKS if task.suits(artifact, given)), None):
        return task
    kinds = " with ".join(kind for kind in ("text", "image", "audio") if kind in given)
    raise InputError(f"This model has no task that takes {kinds}. Prepare its inputs yourself, and give arrays.")
