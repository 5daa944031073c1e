"""Give a file what turns a text or an image into its inputs, and its outputs into an answer.

What the file holds is then read back, and checked against transformers. A file refuses the kind of input that differs.
"""

from typing import Any, TypeVar

from anychip.artifact import Artifact
from anychip.artifact.metadata import Head, Pooling
from anychip.artifact.tokenizer import read_tokenizer
from anychip.checkpoints import vector_layers
from anychip.compiler import assembly
from anychip.core import sizes
from anychip.core.program import Signature
from anychip.core.records import replace
from anychip.errors import RefusalError, WeightsError
from anychip.frontend.subject import Subject
from anychip.models.huggingface import is_transformers, metadata, padding, parity, preprocessing, repository
from anychip.models.huggingface.preprocessing import UnsupportedError
from anychip.models.huggingface.sentence_transformers import SentenceTransformerConfig
from anychip.preprocessing.batches import Batcher
from anychip.preprocessing.chat import Templates
from anychip.preprocessing.images import ImageTransform
from anychip.preprocessing.tokenizer import TextSettings, Tokenizer
from anychip.support import codec
from anychip.support.paths import without_folders
from anychip.support.progress import log

Settings = TypeVar("Settings", TextSettings, Pooling, Head)
_POOLED = ("last_hidden_state", "sentence_embedding")


def add_preprocessing(artifact: Artifact, subject: Subject, strict: bool = False, task: str | None = None) -> Artifact:
    signature = artifact.main.signature
    inputs = {spec.name: spec for spec in signature.inputs}
    sentences = (
        SentenceTransformerConfig.read(repository.of(subject.model))
        if "input_ids" in inputs
        else SentenceTransformerConfig()
    )
    settings, tokenizer, refusals = TextSettings(), None, {}
    reads_tokens = not inputs.keys().isdisjoint(("input_ids", "decoder_input_ids"))
    try:
        tokenizer = preprocessing.auto_tokenizer(subject, sentences) if reads_tokens else None
    except UnsupportedError as cause:
        refusals["texts"] = str(cause)
    head, pooling, image = _checked(metadata.head(subject, tokenizer, sentences, task), subject), Pooling(), None
    if reads_tokens:
        settings = _checked(preprocessing.text_settings(subject, tokenizer, sentences), subject)
        if any(spec.name in _POOLED for spec in signature.outputs):
            pooling = _checked(sentences.pooling(), subject)
    if tokenizer is not None:
        artifact = assembly.with_tokenizer(artifact, tokenizer.backend_tokenizer)
        ours = read_tokenizer(artifact.with_metadata(text=settings))
        if "input_ids" in inputs:
            refusals |= _text_refusals(ours, tokenizer, sentences, subject, signature)
        elif difference := parity.text_difference(ours, tokenizer):
            refusals["texts"] = difference
        if not refusals.get("texts") and _pads(artifact, head):
            settings = padding.neutral(subject.model, ours, {*inputs}, head.task == "classify")
    if "pixel_values" in inputs:
        try:
            image = _image_steps(subject, "L" if inputs["pixel_values"].shape[1:2] == (1,) else "RGB")
        except UnsupportedError as cause:
            refusals["images"] = str(cause)
    if image and head.task in ("detect", "segment"):
        artifact = _with_regions(artifact, subject, head.task)
    if not inputs.keys().isdisjoint(("input_features", "input_values")) and is_transformers(subject.model):
        from anychip.models.huggingface.audio import audio_settings

        try:
            artifact = artifact.with_metadata(**audio_settings(subject.model))
        except UnsupportedError as cause:
            refusals["audio"] = str(cause)
    refusals = {kind: without_folders(reason) for kind, reason in refusals.items()}
    for kind, reason in refusals.items():
        if strict:
            raise RefusalError(f"The file for {subject.name} would take no {kind}: {reason}.")
        log.warning("The file will take no %s: %s.", kind, reason)
    artifact = _with_layer_weights(artifact.with_metadata(pooling=pooling), sentences)
    return artifact.with_metadata(head=head, text=replace(settings, refusals=refusals), image=image)


def _with_layer_weights(artifact: Artifact, sentences: SentenceTransformerConfig) -> Artifact:
    """A model that has no weights of its own gets none of these."""
    for number, layer in enumerate(artifact.manifest.metadata.pooling.layers):
        if layer.shapes and (artifact.main.fingerprint is not None or not artifact.weights):
            try:
                artifact = vector_layers.with_weights(artifact, number, sentences.layer_weights(layer))
            except WeightsError as error:
                raise RefusalError(str(error)) from error
    return artifact


def _checked(settings: Settings, subject: Subject) -> Settings:
    """The settings as a file gives them back.

    A folder may hold any value, and a file with a wrong one would not open.
    """
    try:
        return codec.decode(type(settings), codec.encode(settings))
    except (TypeError, ValueError) as error:
        raise RefusalError(f"The folder of {subject.name} has an impossible setting: {error}.") from error


def _text_refusals(
    ours: Tokenizer, theirs: Any, sentences: SentenceTransformerConfig, subject: Subject, signature: Signature
) -> dict[str, str]:
    room = Batcher(TextSettings(preprocessing.positions(subject.model)), signature).max_length
    cause = sentences.refusal() or parity.text_difference(ours, theirs)
    if cause := cause or parity.length_difference(ours, Batcher(ours.settings, signature), theirs, room):
        return {"texts": cause}
    causes = {"pairs": parity.pair_difference(ours, theirs)}
    if sources := preprocessing.chat_templates(theirs):
        templates = Templates(sources, preprocessing.special_tokens(theirs), ours.settings.control_tokens)
        causes["chats"] = parity.chat_difference(templates, ours, theirs)
    return {kind: cause for kind, cause in causes.items() if cause}


def _pads(artifact: Artifact, head: Head) -> bool:
    """Whether a text may be padded: to the file's least length, or to the others in a batch."""
    signature = artifact.main.signature
    masks = [spec for spec in signature.inputs if spec.name == "attention_mask"]
    minimum = {symbol.name: symbol.min_size for symbol in signature.symbols}
    batched = any(spec.name in (*_POOLED, "text_embeds", "start_logits") for spec in signature.outputs)
    batched |= head.task in ("classify", "tag", "fill")
    return any(batched or sizes.evaluate(mask.shape[-1], minimum) > 1 for mask in masks)


def _image_steps(subject: Subject, mode: str) -> ImageTransform | None:
    if (processor := preprocessing.image_processor(subject)) is None:
        return None
    try:
        steps = codec.decode(ImageTransform, codec.encode(metadata.image_steps(processor, mode)))
        difference = parity.image_difference(steps, processor)
    except Exception as error:  # each processor has settings of its own
        difference = preprocessing.first_sentence(error)
    if difference:
        raise UnsupportedError(f"its {type(processor).__name__} does more than resize, crop and scale ({difference})")
    return steps


def _with_regions(artifact: Artifact, subject: Subject, task: str) -> Artifact:
    from anychip.models.huggingface.regions import region_settings

    outputs = {spec.name for spec in artifact.main.signature.outputs}
    try:
        return artifact.with_metadata(**region_settings(preprocessing.image_processor(subject), task, outputs))
    except UnsupportedError as cause:
        log.warning("For an image, the file will give only the model's own outputs: %s.", cause)
        return artifact
