"""Give a file what turns a text or an image into its inputs, and its outputs into an answer."""

from anychip.artifact import Artifact
from anychip.build import assembly
from anychip.frontend.subject import Subject
from anychip.models import preprocessing


def add_preprocessing(artifact: Artifact, subject: Subject) -> Artifact:
    signature = artifact.manifest.program.signature
    if any(spec.name == "input_ids" for spec in signature.inputs):
        artifact = assembly.with_tokenizer(artifact, preprocessing.tokenizer(subject))
        if any(spec.name == "last_hidden_state" for spec in signature.outputs):
            artifact = assembly.noted(artifact, metadata=preprocessing.for_embedding(subject))
    return artifact
