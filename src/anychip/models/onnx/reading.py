"""Read an ONNX file and its tensors."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, inliner, numpy_helper

from anychip.core.dtypes import Array, short_name
from anychip.errors import CompileError


def read(path: Path) -> Any:
    """Read a model without its external data, which `array` reads one tensor at a time."""
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it has no graph")
        return inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:  # protobuf has kinds of its own
        raise CompileError(f"Cannot read {path} as ONNX: {getattr(error, 'strerror', None) or error}.") from error


def nodes(graph: Any) -> Iterator[Any]:
    """A graph's nodes, with those of its branches."""
    for node in graph.node:
        yield node
        yield from (inner for each in node.attribute if each.HasField("g") for inner in nodes(each.g))


def kind(node: Any) -> str:
    """A node's op, after its domain unless that is the standard's."""
    return f"{node.domain}.{node.op_type}".removeprefix("ai.onnx.").lstrip(".")


def constants(graph: Any) -> dict[str, Any]:
    """The tensors that a graph holds, by the names that its nodes read."""
    held = {
        x.output[0]: each.t for x in graph.node if x.op_type == "Constant" for each in x.attribute if each.HasField("t")
    }
    return held | {tensor.name: tensor for tensor in graph.initializer}


def sizing_names(graph: Any) -> set[str]:
    """The names of the tensors that say how much to resize. They may be floats, but are not weights."""
    return {name for node in nodes(graph) if node.op_type in ("Resize", "Upsample") for name in node.input[1:]}


def homes(path: Path) -> list[Path]:
    """A file that was exported from transformers has the config and the tokenizer beside it, or above `onnx/`."""
    folder = path.absolute().parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


def external_files(path: Path) -> list[Path]:
    entries = (entry for tensor in external_data_helper._get_all_tensors(read(path)) for entry in tensor.external_data)
    return sorted({path.parent / entry.value for entry in entries if entry.key == "location"})


def array(tensor: Any, folder: Path, keep: bool = False) -> Array:
    """A tensor's values. Without `keep` it empties `tensor`, so that the model is not held twice."""
    check_type(tensor.data_type, tensor.name)
    try:
        if external_data_helper.uses_external_data(tensor):
            return _external(tensor, folder)
        found: Array = numpy_helper.to_array(tensor).copy()
    except (OSError, ValueError) as error:
        raise CompileError(
            f"Cannot read the tensor {tensor.name}: {error}. Keep the model's data files in its folder."
        ) from error
    if not keep:
        tensor.ClearField("raw_data")
    return found


def _external(tensor: Any, folder: Path) -> Array:
    """Read external data. ONNX's own reader refuses links, and each file in Hugging Face's cache is one."""
    info = external_data_helper.ExternalDataInfo(tensor)
    if Path(info.location).is_absolute() or ".." in Path(info.location).parts:
        raise ValueError(f"{info.location} is outside the model's folder")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    path, offset, size = folder / info.location, info.offset or 0, math.prod(tensor.dims) * dtype.itemsize
    if not 0 <= offset <= offset + size <= path.stat().st_size:
        raise ValueError(f"{info.location} is cut short")
    found: Array = np.fromfile(path, np.uint8, size, offset=offset).view(dtype).reshape(tensor.dims)
    return found


def check_type(code: int, name: str) -> str:
    """Our name for one of ONNX's element types."""
    known = code in onnx.helper.get_all_tensor_dtypes()
    if found := known and short_name(onnx.helper.tensor_dtype_to_np_dtype(code)):
        return found
    kind = onnx.TensorProto.DataType.Name(code) if known else "not a tensor type"
    raise CompileError(f"The type of {name} is {kind}, which anychip lacks. Export the model with another type.")
