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


def _embedding(vector: Any) -> Iterator[str]:
    yield " ".join(f"{value:.6g}" for value in vector.tolist())


def _outputs(outputs: Any) -> Iterator[str]:
    from anychip.core.dtypes import short_name

    for name, array in outputs.items():
        first = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in array.ravel()[:6].tolist()]
        yield f"{name}: {short_name(array.dtype)}{list(array.shape)} {' '.join(first)}{' ...' * (array.size > 6)}"


# Of an answer's keys, the first that is here is shown.
_SHOWN: dict[str, Callable[[Any], Iterable[str]]] = {
    "text": str.splitlines,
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
