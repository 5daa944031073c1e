"""The answers of `anychip run`, as lines for people to read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from anychip.support.progress import printable


def _labels(labels: Any) -> Iterator[str]:
    return (f"{each['score']:.4f}  {each['label']}" for each in labels)


def _tokens(tokens: Any) -> Iterator[str]:
    for token in tokens:
        yield f"{token['token']}: " + ", ".join(f"{each['label']} {each['score']:.4f}" for each in token["labels"])


def _entities(entities: Any) -> Iterator[str]:
    for each in entities:
        yield f"{each['score']:.4f}  {each['entity_group']}  {each['word']}  [{each['start']}:{each['end']}]"
    if not entities:
        yield "(no entities)"


def _answers(answers: Any) -> Iterator[str]:
    return (f"{x['score']:.4f}  {x['answer'] or '(no answer)'}  [{x['start']}:{x['end']}]" for x in answers)


def _chunks(chunks: Any) -> Iterator[str]:
    return ("{:7.2f} {:7.2f}  {}".format(*each["timestamp"], each["text"].strip()) for each in chunks)


def _boxes(boxes: Any) -> Iterator[str]:
    yield from (f"{each['score']:.4f}  {each['label']}  {list(each['box'].values())}" for each in boxes)
    if not boxes:
        yield "(no boxes)"


def _masks(masks: Any) -> Iterator[str]:
    for each in masks:
        score, mask = "" if each["score"] is None else f"{each['score']:.4f}  ", each["mask"]
        yield f"{score}{each['label']}  {mask.histogram()[255] / mask.width / mask.height:.1%} of the image"
    if not masks:
        yield "(no masks)"


def run_lengths(mask: Any) -> dict[str, list[int]]:
    """A mask as COCO's uncompressed RLE: the lengths of its runs, column by column, from one of zeros."""
    import numpy as np

    pixels = np.asarray(mask).ravel("F")
    changes = np.flatnonzero(np.diff(pixels, prepend=0))
    return {"size": [mask.height, mask.width], "counts": np.diff([0, *changes, pixels.size]).tolist()}


def _embedding(vector: Any) -> Iterator[str]:
    yield " ".join(f"{value:.6g}" for value in vector.tolist())


def _outputs(outputs: Any) -> Iterator[str]:
    from anychip.core.dtypes import short_name

    for name, array in outputs.items():
        first = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in array.ravel()[:6].tolist()]
        yield f"{name}: {short_name(array.dtype)}{list(array.shape)} {' '.join(first)}{' ...' * (array.size > 6)}"


# Of an answer's keys, the first that is here is shown.
_SHOWN: dict[str, Callable[[Any], Iterable[str]]] = {
    "chunks": _chunks,
    "text": lambda text: text.strip().splitlines(),
    "boxes": _boxes,
    "masks": _masks,
    "labels": _labels,
    "answers": _answers,
    "entities": _entities,
    "tokens": _tokens,
    "embedding": _embedding,
    "outputs": _outputs,
}


def lines(answer: Mapping[str, Any]) -> Iterator[str]:
    key = next(key for key in _SHOWN if key in answer)
    return map(printable, _SHOWN[key](answer[key]))
