"""What it means for two runs of a graph to agree, if some of its nodes turn rounding errors into large differences.

A vocoder takes the sine of a phase of 100,000, or the phase of an empty bin. Two runtimes then differ widely.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from anychip.core.dtypes import Array, to_numpy, to_torch
from anychip.core.tolerances import difference

_LARGE_ANGLE = 100


def _amplifies(node: Any, x: Any) -> bool:
    if node.kind in ("Sin", "Cos", "Tan") and isinstance(x, Tensor) and x.numel():
        return bool(x.abs().max() > _LARGE_ANGLE)
    return "phase" in node.attributes


def _nodes(module: Any) -> list[Any]:
    return list(vars(module)["onnx_graph"].steps)


def sensitive_names(module: Any, run: Callable[[], object]) -> list[str]:
    """The values whose last bits matter, in a run of the module: large angles, and spectra whose phase is taken."""
    names = []

    def note(node: Any, args: tuple[Any, ...]) -> None:
        if args[0] and _amplifies(node, args[0][0]):
            names.append(node.writes[0] if "phase" in node.attributes else node.reads[0])

    with ExitStack() as hooks:
        for node in _nodes(module):
            hooks.enter_context(node.register_forward_pre_hook(note))
        run()
    return names


@contextmanager
def pinned(module: Any, names: Sequence[str], theirs: Mapping[str, Array], tolerance: float) -> Iterator[list[str]]:
    """While the module runs, check these values against `theirs`, and go on from their values.

    Yields a list, which gets words for each fault.
    """
    faults: list[str] = []

    def after(node: Any, args: tuple[Any, ...], results: list[Any]) -> list[Any]:
        results = list(results)
        for position, name in enumerate(node.writes):
            if name in names and name in theirs and isinstance(results[position], Tensor):
                if (found := difference(to_numpy(results[position]), theirs[name])).within(tolerance):
                    results[position] = to_torch(theirs[name])
                else:
                    faults.append(f"{name} has {found}")
        return results

    with ExitStack() as hooks:
        for node in _nodes(module):
            hooks.enter_context(node.register_forward_hook(after))
        yield faults
