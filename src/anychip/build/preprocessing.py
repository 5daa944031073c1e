"""Give a file what turns a text or an image into its inputs, and its outputs into an answer."""

from anychip.artifact import Artifact
from anychip.build import assembly
from anychip.frontend.subject import Subject
from anychip.models import describing, preprocessing


def add_preprocessing(artifact: Artifact, subject: Subject) -> Artifact:
    signature = artifact.manifest.program.signature
    inputs = {spec.name for spec in signature.inputs}
    tokenizer = preprocessing.auto_tokenizer(subject) if "input_ids" in inputs else None
    notes = describing.for_answers(subject, tokenizer)
    if "input_ids" in inputs:
        artifact = assembly.with_tokenizer(artifact, getattr(tokenizer, "backend_tokenizer", None))
        notes |= preprocessing.for_texts(subject, tokenizer)
    if "input_ids" in inputs and any(spec.name == "last_hidden_state" for spec in signature.outputs):
        notes |= preprocessing.for_embedding(subject)
    if "pixel_values" in inputs:
        notes |= describing.for_images(subject)
    return assembly.noted(artifact, metadata=notes)
