"""A file as it is with a folder's weights: with that folder's labels, and its settings for generating.

A tokenizer, a pooling or an image processor is only compared, since only a compile can check one. If it differs, the
model still takes tensors, and what would use the file's own in its place is refused.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anychip.artifact.artifact import TOKENIZER, Artifact
from anychip.artifact.manifest import GenerationSettings
from anychip.artifact.metadata import LABELLED, Head
from anychip.checkpoints import configs, preprocessing, vector_layers
from anychip.checkpoints.reading import Checkpoint, folder_of, read_settings
from anychip.core.records import replace
from anychip.errors import InputError, WeightsError
from anychip.preprocessing import read_text
from anychip.support import codec

_SAMPLE_TEXTS = ("The Quick brown fox's 1234 jumps, twice!", " Straße  café\n\tＡ 空は青い 🙂")  # noqa: RUF001 - a wide letter


def adopted(artifact: Artifact, checkpoint: Checkpoint | None) -> Artifact:
    if (folder := folder_of(checkpoint)) is None:
        return artifact
    metadata, generation = artifact.manifest.metadata, artifact.manifest.generation
    head, text, known = metadata.head, metadata.text, metadata.provenance
    config = read_settings(folder / "config.json")
    try:
        theirs = preprocessing.settings(folder, known.image_defaults if known else {})
        if config and head.task in LABELLED:
            head = _head(head, config, theirs.get(preprocessing.SCORES) is not None)
        if config and head.task_specific_params:
            known_tasks = codec.convert(dict[str, dict[str, Any]], config.get("task_specific_params") or {})
            head = replace(head, task_specific_params=known_tasks)
        if generation:
            generation = _generation(generation, folder, config)
            if templates := codec.convert(dict[str, str], _chat_templates(folder)):
                generation = replace(generation, chat_template=templates.pop("default", None))
                text = replace(text, chat_templates=templates)
        tokenizer, steps = _differences(artifact, folder, known.preprocessing if known else {}, theirs)
    except InputError as error:
        raise WeightsError(str(error)) from error
    except (OSError, ValueError, TypeError, AttributeError, KeyError) as error:
        raise WeightsError(f"Cannot read the settings in {folder}: {error!r:.200}") from error
    metadata = replace(metadata, head=head, text=text, other_tokenizer=tokenizer, other_steps=steps)
    artifact = artifact if steps else vector_layers.adopted(artifact, folder)
    return artifact.with_manifest(metadata=metadata, generation=generation)


def require_tokenizer(artifact: Artifact) -> None:
    """Refuse to use the file's tokenizer if the weights' folder has another."""
    _refuse(artifact, artifact.manifest.metadata.other_tokenizer)


def require_steps(artifact: Artifact) -> None:
    """Refuse to preprocess or postprocess if the weights' folder does that differently."""
    metadata = artifact.manifest.metadata
    _refuse(artifact, metadata.other_tokenizer or metadata.other_steps)


def _refuse(artifact: Artifact, difference: str) -> None:
    if difference:
        raise WeightsError(
            f"The folder of these weights treats texts or images otherwise than {artifact} does: {difference}."
            " Compile that folder, or call the model with tensors."
        )


def _head(old: Head, config: Mapping[str, Any], reranks: bool) -> Head:
    """The head with the folder's labels. The function of a reranker's scores is only compared."""
    names = config.get("id2label") or dict(enumerate(config.get("label_names") or ()))
    if not names and "pretrained_cfg" in config:  # timm names ImageNet's classes itself
        return old
    names = names or {number: f"LABEL_{number}" for number in range(config.get("num_labels") or 2)}
    activation = old.activation if reranks else configs.activation(config.get("problem_type"))
    return replace(old, labels={int(number): str(name) for number, name in names.items()}, activation=activation)


def _generation(old: GenerationSettings, folder: Path, config: Mapping[str, Any]) -> GenerationSettings:
    words = read_settings(folder / "special_tokens_map.json") | read_settings(folder / "tokenizer_config.json")
    tokens = {name: preprocessing.token_text(token) for name, token in words.items() if name.endswith("_token")}
    special = old.special_tokens | {name: token for name, token in tokens.items() if isinstance(token, str)}
    own = read_settings(folder / "generation_config.json")
    given = {name: value for name, value in (own or config).items() if value is not None}
    defaults = given if own else old.defaults | given
    max_length = min(filter(None, (old.max_length, config.get("max_position_embeddings"))), default=None)
    reading = codec.convert(dict[str, Any], words.get("response_template") or {})
    if not reading and not _chat_templates(folder):  # a response template belongs with its chat template
        reading = old.response_template or {}
    return replace(
        old, defaults=defaults, special_tokens=special, max_length=max_length, response_template=reading or None
    )


def _chat_templates(folder: Path) -> dict[str, str]:
    """The folder's chat templates, by name.

    Those in files of their own replace those in the tokenizer's config, as in transformers.
    """
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: read_text(path) for name, path in files.items()}
    found = (read_settings(folder / name) for name in ("chat_template.json", "tokenizer_config.json"))
    given: Any = next(filter(None, (config.get("chat_template") for config in found)), {})
    if isinstance(given, list):
        return {each["name"]: each["template"] for each in given}
    return {"default": given} if isinstance(given, str) else dict(given)


def _differences(
    artifact: Artifact, folder: Path, ours: Mapping[str, Any], theirs: Mapping[str, Any]
) -> tuple[str, str]:
    """Words for a difference in the tokenizer, and for one in another step. Either may be empty."""
    differing = {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
    if ours and preprocessing.MODULES in theirs.keys() - ours.keys():
        differing.add(preprocessing.MODULES)
    tokenizer = steps = ""
    for name in sorted(differing - {preprocessing.TOKENIZER_DIGEST, *preprocessing.SENTENCEPIECE}):
        words = f"{name} is {theirs[name]!r:.80}, and was {ours.get(name)!r:.80}"
        if name in preprocessing.SPLITTING:
            tokenizer = words
        else:
            steps = words
    same_file = preprocessing.TOKENIZER_DIGEST in (ours.keys() & theirs.keys()) - differing
    other_pieces = preprocessing.TOKENIZER_DIGEST not in theirs and differing.intersection(preprocessing.SENTENCEPIECE)
    if TOKENIZER in artifact.sections and not same_file and (other_pieces or not _splits_alike(artifact, folder)):
        tokenizer = "its tokenizer gives other tokens"
    if (ctc := artifact.manifest.metadata.ctc) and not ctc.fits(read_settings(folder / "vocab.json")):
        tokenizer = "its vocab.json has other characters"
    return tokenizer, steps


def _splits_alike(artifact: Artifact, folder: Path) -> bool:
    """Whether the folder's tokenizer is the file's. A folder with no tokenizer has the file's."""
    from tokenizers import Tokenizer

    ours = Tokenizer.from_str(artifact.text(TOKENIZER))
    if (folder / "tokenizer.json").exists():
        text = read_text(folder / "tokenizer.json")
        try:
            theirs = Tokenizer.from_str(text)
        except Exception:  # the library has no kind of its own
            return False
        for tokenizer in (ours, theirs):
            tokenizer.no_padding()
            tokenizer.no_truncation()
        alike = all(ours.encode(text).ids == theirs.encode(text).ids for text in _SAMPLE_TEXTS)
        added = [{token.content for token in each.get_added_tokens_decoder().values()} for each in (ours, theirs)]
        return alike and added[1] <= added[0] and ours.get_vocab() == theirs.get_vocab()
    vocabulary = read_settings(folder / "vocab.json")
    if (folder / "vocab.txt").exists():
        lines = read_text(folder / "vocab.txt").removesuffix("\n").split("\n")
        vocabulary = {token: number for number, token in enumerate(lines)}
    return bool(vocabulary.items() <= ours.get_vocab().items())
