"""An ONNX file as a PyTorch module, so that it goes through the same export and passes as any other."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from anychip.checkpoints.reading import read_settings
from anychip.core.records import replace
from anychip.errors import WeightsError
from anychip.frontend.subject import Subject
from anychip.models.reshaping import Shapes, reshape
from anychip.support.progress import announce, log

# ONNX Runtime 1.32 sends telemetry unless this is set when it loads. Every compile imports this package first, so it
# also holds for a user's script that imports it, or an exporter that does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def subject(
    path: Path, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], axes: Any, shapes: Shapes | None
) -> Subject:
    from anychip.models.onnx import inputs, ort_check, reading
    from anychip.models.onnx.network import network

    with announce(f"Loading {name}"):
        model = reading.read(path)
        module: Any = network(model, path.parent)
    declared = inputs.declared(model.graph)
    example = inputs.example(model.graph, declared, args, kwargs, None if shapes else ort_check.largest_result(path))
    if isinstance(axes, tuple | list):
        axes = dict(zip(example, axes, strict=False))
    found = Subject(name, module, (), example, inputs.dynamic_axes(declared) if axes is None else axes)
    found = reshape(found, inputs.with_followers(declared, shapes)) if shapes else found
    with announce("Checking the translation against ONNX Runtime"):
        ort_check.compare(path, module, {each.name: found.kwargs[key] for key, each in declared.items()})
    _adopt_folder(module, reading.homes(path))
    return replace(found, fills=inputs.fills(declared), packed=module.packed)


def rounds_activations(model: Any) -> bool:
    """Whether a model is a translated graph that rounds values to codes as it runs."""
    if not hasattr(model, "onnx_graph"):
        return False
    from anychip.models.onnx.rounding import rounding_nodes

    return bool(rounding_nodes(model))


def _adopt_folder(module: Any, folders: list[Path]) -> None:
    """The first that has a config.json. Another program's file of that name must not stop the compile."""
    for path in (folder / "config.json" for folder in folders):
        try:
            if config := read_settings(path):
                module.config, module.name_or_path = SimpleNamespace(**config), str(path.parent)
                return
        except WeightsError as error:
            log.warning("%s\nThe file will have no labels or tokenizer from that folder.", error)
