"""The ops that the standard defines by a function body, which stands in for a translation of ours.

Most bodies depend on the types of the inputs. So a body is built when its node runs, and those are known.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import onnx
from onnx import defs, helper
from torch import Tensor

from anychip.core.dtypes import NUMPY, short_name
from anychip.errors import CompileError
from anychip.models.onnx.registry import OPS, Context, Value, require

_DEFINED = (
    "BlackmanWindow CausalConvWithState CenterCropPad GeGLU GroupedMatMul HammingWindow HannWindow"
    " LinearAttention MeanVarianceNormalization NegativeLogLikelihoodLoss Shrink SoftmaxCrossEntropyLoss SwiGLU"
    " Unpack"
)


def by_definition(kind: str, given: Sequence[Value | None], attributes: Mapping[str, Any], context: Context) -> Any:
    """Run a node as the function body of its op."""
    schema = defs.get_schema(kind, context.opset)
    for name in attributes:
        require(name in schema.attributes, f"the attribute {name}")
    own = [helper.make_attribute(k, v, attr_type=schema.attributes[k].type.value) for k, v in attributes.items()]
    node = helper.make_node(kind, ["" if x is None else f"x{n}" for n, x in enumerate(given)], context.outputs)
    node.attribute.extend(own)
    body = _body(schema, node, given, context.opset)
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    _bind(body, defaults | {each.name: each for each in own})
    written = {name for inner in body.node for name in inner.output}
    results = [name if name in written else "" for name in body.output[: len(context.outputs)]]
    graph = helper.make_graph(body.node, kind, [], [onnx.ValueInfoProto(name=name) for name in results])
    opset = max((each.version for each in body.opset_import if not each.domain), default=context.opset)
    try:
        values = dict.fromkeys(body.input) | dict(zip(body.input, given, strict=False))
        return context.run_body(graph, opset, values, context.types)
    except CompileError as error:
        reason = str(error).partition("\n")[0]
        raise NotImplementedError(f"in ONNX's definition of it, {reason[0].lower()}{reason[1:]}") from error


def _body(schema: Any, node: Any, given: Sequence[Value | None], opset: int) -> Any:
    if schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        types = [_type(value).SerializeToString() for value in given]
        text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    else:
        text = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, opset))
    body = onnx.FunctionProto.FromString(text)
    require(body.node, "this combination of inputs and attributes")
    return body


def _nearest(versions: Sequence[int], opset: int) -> int:
    """An op may be older than its first body, which still defines that version of it."""
    return max((version for version in versions if version <= opset), default=min(versions))


def _type(value: Value | None) -> Any:
    if value is None:
        return onnx.TypeProto()
    symbols = not isinstance(value, Tensor) and value.dtype == object
    code = helper.np_dtype_to_tensor_dtype(NUMPY["i64" if symbols else str(short_name(value.dtype))])
    return helper.make_tensor_type_proto(code, [size if isinstance(size, int) else None for size in value.shape])


def _bind(graph: Any, attributes: Mapping[str, Any]) -> None:
    """Put the node's attributes where the body refers to them."""
    for node in graph.node:
        for each in list(node.attribute):
            if each.HasField("g"):
                _bind(each.g, attributes)
            elif each.ref_attr_name in attributes:
                name = each.name
                each.CopyFrom(attributes[each.ref_attr_name])
                each.name = name
            elif each.ref_attr_name:
                node.attribute.remove(each)


OPS.update({kind: partial(by_definition, kind) for kind in _DEFINED.split()})
