"""What every task of a `Pipeline` is given, and what it gives back."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from anychip.artifact import Artifact
from anychip.errors import InputError
from anychip.runtime.model import Model
from anychip.support.options import checked_fields

if TYPE_CHECKING:
    from anychip.generation import LLM

Answer = dict[str, Any]


@dataclass(frozen=True)
class Item:
    """One input of a call. All the items of a call have the same fields."""

    text: Any = None
    pair: Any = None
    image: Any = None
    audio: Any = None


class Loaded:
    """The file of a pipeline on its device: as a `Model`, and as an `LLM` for the tasks that generate."""

    def __init__(self, given: "Model | LLM"):
        self.artifact, self._starting = given.artifact, threading.Lock()
        self._model = given if isinstance(given, Model) else None
        self._llm = None if isinstance(given, Model) else given

    @property
    def model(self) -> Model:
        if self._model is None:
            raise InputError("This task does not generate. Give the Pipeline what anychip.load returns, not an LLM.")
        return self._model

    @property
    def llm(self) -> "LLM":
        """It starts on first use, and closes with the model."""
        from anychip.generation import LLM

        with self._starting:
            if self._llm is None:
                self._llm = LLM(self.artifact, self.model.device, **self.model.load_options)
                self.model.closing.callback(self._llm.close)
            return self._llm


@dataclass(frozen=True)
class NoOptions:
    pass


class Task(ABC):
    """One kind of answer. It is made on the first call that needs it, and threads then share it."""

    # A dataclass of the call's keyword arguments, annotated as `support.options` describes.
    Options: ClassVar[type] = NoOptions
    generates: ClassVar[bool] = False  # it runs only the `LLM`

    def __init__(self, loaded: Loaded, top: int):
        self.loaded, self.artifact, self.top = loaded, loaded.artifact, top

    @classmethod
    @abstractmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        """Whether it answers a call to this file. `given` names the call's inputs and options, such as "text"."""

    def options(self, given: Mapping[str, Any]) -> Any:
        return self.Options(**checked_fields(self.Options, given, InputError))

    @abstractmethod
    def answers(self, items: Sequence[Item], options: Any) -> Iterator[tuple[int, Answer]]:
        """Each item's number with its answer, in any order, as soon as that is ready.

        An answer may have the model's own "outputs" for its item, each with a batch axis of one.
        """
