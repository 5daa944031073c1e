"""Write a launch's grid down as arithmetic, so that a file can keep it without its Python."""

from functools import partialmethod
from typing import Any


class Formula:
    """Stands for a dynamic size in a grid, and writes down the arithmetic that is done on it."""

    def __init__(self, text: str):
        self._text = text

    def __str__(self) -> str:
        return self._text

    def _with(self, other: object, template: str) -> "Formula":
        return Formula(template.format(self, other)) if isinstance(other, int | Formula) else NotImplemented

    def _refuse(self, *_: object) -> Any:
        raise TypeError("a dynamic size cannot be compared")

    __add__ = __radd__ = partialmethod(_with, template="({0} + {1})")
    __mul__ = __rmul__ = partialmethod(_with, template="({0} * {1})")
    __sub__ = partialmethod(_with, template="({0} - {1})")
    __rsub__ = partialmethod(_with, template="({1} - {0})")
    __floordiv__ = partialmethod(_with, template="({0} // {1})")
    __rfloordiv__ = partialmethod(_with, template="({1} // {0})")
    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
