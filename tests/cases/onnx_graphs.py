"""Small ONNX graphs that are made from text, or by ONNX Runtime's quantizer."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization

from anychip.models import onnx as importing


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def codes(dtype, low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def save(folder, body, inputs, outputs="y", opset=21, **constants):
    """`inputs` has an example for each, or else the example and its shape with names. `ms` is ONNX Runtime's domain."""
    text = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> g () => () {{ {body} }}'
    model = onnx.parser.parse_model(text.replace(" ms.", " com.microsoft."))
    for name, given in inputs.items():
        example, shape = given if isinstance(given, tuple) else (given, given.shape)
        kind = helper.np_dtype_to_tensor_dtype(example.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}{number}"
    onnx.save(model, folder / "graph.onnx")
    return folder / "graph.onnx"


def examples(inputs):
    return {name: given[0] if isinstance(given, tuple) else given for name, given in inputs.items()}


def onnx_runtime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def translate(path, inputs):
    """The checked translation, and its outputs."""
    subject = importing.subject(path, path.name, (), inputs, None, None)
    with torch.no_grad():
        return subject, [value.numpy() for value in subject.model(**subject.kwargs).values()]


IMAGES = {"x": (normal(2, 4, 8, 8), ["batch", 4, 8, 8])}


def classifier(folder):
    """A convolution, a depthwise one, a residual, poolings and two linear layers."""
    body = """
        a = Conv<pads = [1, 1, 1, 1]>(x, k1, b1) r = Relu(a) d = Conv<pads = [1, 1, 1, 1], group = 16>(r, k2)
        s = Add(d, r) g = Sigmoid(s) m = Mul(s, g) l = LeakyRelu(m) c = Concat<axis = 1>(l, r)
        p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(c) q = GlobalAveragePool(p) f = Flatten(q)
        h = Gemm<transB = 1>(f, w1, b2) o = MatMul(h, w2) y = Softmax(o)
    """
    weights = {"k1": normal(16, 4, 3, 3) / 6, "b1": normal(16), "k2": normal(16, 1, 3, 3) / 3}
    path = save(folder, body, IMAGES, "y o", **weights, w1=normal(64, 32) / 6, b2=normal(64), w2=normal(64, 24) / 8)
    model = onnx.load(path)
    for output in model.graph.output:
        output.CopyFrom(helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, ["batch", 24]))
    onnx.save(model, path)
    return path


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._calls = iter([examples(IMAGES)])

    def get_next(self):
        return next(self._calls, None)


def _static(form, inputs="QUInt8", weights="QInt8", **options):
    types = {"activation_type": quantization.QuantType[inputs], "weight_type": quantization.QuantType[weights]}
    return lambda old, new: quantization.quantize_static(
        old, new, _Calibration(), quantization.QuantFormat[form], **types, **options
    )


# Each way to quantize the classifier, and the packings of its weights that our kernels then read.
QUANTIZERS = {
    "qdq": (_static("QDQ", "QInt8", per_channel=True), ["int8"] * 3),
    "qdq unsigned": (_static("QDQ", weights="QUInt8"), ["int8"] * 2),
    "qdq 16 and 4 bits": (_static("QDQ", "QUInt16", "QInt4", per_channel=True), ["int8", "int4", "int4"]),
    "fake": (_static("QDQ", extra_options={"AddQDQPairToWeight": True}), ["int8"] * 3),
    "operators": (_static("QOperator", per_channel=True), ["int8"] * 3),
    "dynamic": (lambda old, new: quantization.quantize_dynamic(old, new), ["int8"] * 3),
}


def quantized_classifier(folder, way):
    QUANTIZERS[way][0](classifier(folder), folder / "quantized.onnx")
    return folder / "quantized.onnx"
