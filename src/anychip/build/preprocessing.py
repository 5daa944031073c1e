"""Give a file what turns a text or an image into its inputs, and its outputs into an answer."""

from anychip.artifact import Artifact
from anychip.build import assembly
from anychip.frontend.subject import Subject
from anychip.models import describing, preprocessing


def add_preprocessing(artifact: Artifact, subject: Subject) -> Artifact:
    signature = artifact.manifest.program.signature
    inputs, notes = {spec.name for spec in signature.inputs}, describing.for_answers(subject)
    if "input_ids" in inputs:
        artifact = assembly.with_tokenizer(artifact, preprocessing.tokenizer(subject))
        notes |= preprocessing.for_texts(subject)
    if "input_ids" in inputs and any(spec.name == "last_hidden_state" for spec in signature.outputs):
        notes |= preprocessing.for_embedding(subject)
    if "pixel_values" in inputs:
        notes |= describing.for_images(subject)
    return assembly.noted(artifact, metadata=notes)
