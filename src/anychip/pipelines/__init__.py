"""`anychip.Pipeline`: from a text, an image or a recording to the answer, with what the file itself holds."""

import logging
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from anychip.errors import InputError
from anychip.pipelines.classification import reranks
from anychip.pipelines.registry import task_for
from anychip.pipelines.task import Answer, Item, Loaded, Task
from anychip.runtime.model import Model
from anychip.support.options import checked, whole
from anychip.support.progress import log, tracked

if TYPE_CHECKING:
    from anychip.generation import LLM


class Pipeline:
    """Preprocessing and postprocessing around a model that was compiled from a Hugging Face id or folder."""

    def __init__(self, model: "Model | LLM", top: int = 5):
        """`model` may be an `LLM` if its task generates, as translation does."""
        if isinstance(model, Model):
            model.artifact.forward()  # which says what a file without it lacks
        elif not _is_llm(model):
            raise InputError(f"A Pipeline takes what anychip.load returns, not a {type(model).__name__}.")
        if not isinstance(top, int) or top < 1:
            raise InputError(f"top must be a whole number from 1, not {top!r}.")
        self.model, self._loaded, self._top = model, Loaded(model), top
        self._tasks: dict[type[Task], Task] = {}

    def __call__(
        self,
        text: Any = None,
        pair: Any = None,
        *,
        image: Any = None,
        audio: Any = None,
        show_progress_bar: bool | None = None,
        **options: Any,
    ) -> Any:
        """Answer a text, an image or a recording with a dict, or each of a list of those with a list of dicts.

        `pair` is a second text, such as a document or a context. An input that is no list goes with each item of one.
        The options are those of the model's task, such as `prompt_name` or `candidate_labels`.
        The answer to a single input also has the model's own "outputs", for a batch of one.
        By default, a list shows its progress if the `anychip` logger is at INFO level.
        """
        inputs = {"text": text, "pair": pair, "image": image, "audio": audio}
        inputs, options = ({name: x for name, x in each.items() if x is not None} for each in (inputs, options))
        kind = task_for(self._loaded.artifact, frozenset({*inputs, *options}))
        if kind not in self._tasks:
            self._tasks[kind] = kind(self._loaded, self._top)
        task = self._tasks[kind]
        if (items := _items(inputs)) is None:
            ((_, answer),) = task.answers([Item(**inputs)], task.options(options))
            return answer
        shown = log.isEnabledFor(logging.INFO) if show_progress_bar is None else show_progress_bar
        answers: dict[int, Answer] = {}
        for number, answer in tracked(task.answers(items, task.options(options)), len(items), shown):
            if len(answer) > 1:  # the hidden states of a long list would not fit in memory
                answer.pop("outputs", None)
            answers[number] = answer
        return [answers[number] for number in range(len(items))]

    def rank(
        self, query: str, documents: Any, top_k: int | None = None, return_documents: bool = False, **options: Any
    ) -> list[dict[str, Any]]:
        """A reranker's documents for the query, best first: each one's "corpus_id" and "score", and its "text"."""
        if not isinstance(query, str) or not _is_list("pair", documents):
            raise InputError("rank takes one query, and a list of documents.")
        if top_k is not None:
            checked("top_k", top_k, Annotated[int, whole(1)], InputError)
        if not reranks(self._loaded.artifact):
            raise InputError("rank needs a reranker: a classifier that gives one score for a pair of texts.")
        documents = list(documents)
        ranked = [
            {"corpus_id": n, "score": answer["score"], **({"text": documents[n]} if return_documents else {})}
            for n, answer in enumerate(self(query, documents, **options))
        ]
        return sorted(ranked, key=lambda each: -each["score"])[:top_k]


def _is_llm(model: object) -> bool:
    from anychip.generation import LLM

    return isinstance(model, LLM)


def _items(inputs: dict[str, Any]) -> list[Item] | None:
    """The items of a call, or `None` if none of its inputs is a list."""
    lists = {name: list(value) for name, value in inputs.items() if _is_list(name, value)}
    if not lists:
        return None
    if name := next((name for name, each in lists.items() if any(x is None for x in each)), None):
        raise InputError(f"Item {[x is None for x in lists[name]].index(True)} of {name} is None.")
    if len({len(each) for each in lists.values()}) > 1:
        counts = " and ".join(f"{name} has {len(each)}" for name, each in lists.items())
        raise InputError(f"The lists must have one length, but {counts}.")
    return [Item(**inputs | dict(zip(lists, row, strict=True))) for row in zip(*lists.values(), strict=True)]


def _is_list(name: str, value: object) -> bool:
    """An array holds the pixels or the samples of one input. Texts may come in an array, or in a table's column."""
    if name in ("image", "audio"):
        has_rate = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Real)  # of its samples
        return isinstance(value, list | tuple) and not has_rate
    is_one = isinstance(value, str | bytes | dict | set | frozenset) or (
        isinstance(value, np.ndarray) and not value.ndim
    )
    return not is_one and (hasattr(value, "__iter__") or hasattr(value, "__len__"))
