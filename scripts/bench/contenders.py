"""Each contender as a function from nothing to its result. What is slow to build is kept in a folder."""

# ruff: noqa: E402
import copy
import hashlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

# No peer may send usage reports, here or in a child process. Each decides when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from onnxruntime import quantization
from onnxruntime.transformers import optimizer
from workloads import Plain, Workload

import anychip

Fail = onnxruntime.capi.onnxruntime_pybind11_state.Fail
Call = Callable[[], np.ndarray]
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(anychip.__file__).parent.rglob("*.py")))))


class Contenders:
    """anychip gets its default flags, and so dynamic shapes. The peers get the exact shape, which suits them best."""

    def __init__(self, workload: Workload, folder: Path, threads: int):
        self.workload, self.folder, self.threads = workload, folder, threads
        self.plain, self.tensors = Plain(workload).eval(), tuple(workload.inputs.values())
        self.arrays = {name: tensor.numpy() for name, tensor in workload.inputs.items()}
        folder.mkdir(parents=True, exist_ok=True)

    def anychip_file(self, dtype: str, exact: bool = False) -> Path:
        """`dtype` may be "w8a8"."""
        kind = f"{dtype}-{'exact' if exact else 'dynamic'}"
        folder = self.folder if exact else self.folder.with_name(self.folder.name.rpartition("-")[0])  # for any size
        path = folder / f"{kind}-{_SOURCE.hexdigest()[:8]}.anychip"
        if not path.exists():
            folder.mkdir(exist_ok=True)
            for stale in folder.glob(f"{kind}-*.anychip"):
                stale.unlink()
            shapes = {name: array.shape for name, array in self.arrays.items()} if exact else None
            options = (
                {"dtype": "f32", "quantize": dtype, "calibration": [self.arrays]}
                if dtype == "w8a8"
                else {"dtype": dtype}
            )
            anychip.compile(self.workload.model, shapes=shapes, generate=False, **options).save(path)
        return path

    def anychip(self, dtype: str, exact: bool = False) -> Call:
        model = anychip.load(self.anychip_file(dtype, exact), "cpu", threads=self.threads)
        return lambda: model(**self.arrays)[self.workload.output]

    def eager(self) -> Call:
        return lambda: self.plain(*self.tensors).numpy()

    def torch_compile(self) -> Call:
        torch._inductor.config.freezing = True
        compiled = torch.compile(copy.deepcopy(self.plain), dynamic=False)
        return lambda: compiled(*self.tensors).numpy()

    def onnx_file(self, fused: bool = False) -> Path:
        path = self.folder / ("fused.onnx" if fused else "plain.onnx")
        if not path.exists() and fused:
            optimizer.optimize_model(str(self.onnx_file()), self.workload.fusions).save_model_to_file(str(path))
        elif not path.exists():
            names = list(self.arrays)
            torch.onnx.export(self.plain, self.tensors, path, input_names=names, external_data=False, verbose=False)
        return path

    def onnx_int8_file(self, fused: bool) -> Path:
        """As its documentation advises: dynamic for transformers, and static for convolutions."""
        path = self.folder / f"int8-{self.onnx_file(fused).name}"
        if not path.exists():
            model = onnx.load(self.onnx_file(fused))
            del model.graph.value_info[:]  # the quantizer transposes weights, and then trips over their old shapes
            if self.workload.fusions:
                options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
                quantization.quantize_dynamic(model, path, per_channel=True, extra_options=options)
            else:
                reader = SimpleNamespace(get_next=partial(next, iter([self.arrays]), None))
                quantization.quantize_static(
                    model, path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
                )
        return path

    def onnx_runtime(self, fused: bool = False, int8: bool = False) -> Call:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = onnxruntime.InferenceSession((self.onnx_int8_file if int8 else self.onnx_file)(fused), options)
        return lambda: session.run(None, self.arrays)[0]

    def openvino(self, dtype: str) -> Call:
        path = self.folder / "openvino.xml"
        if not path.exists():
            shapes = [list(tensor.shape) for tensor in self.tensors]
            converted = openvino.convert_model(self.plain, example_input=self.tensors, input=shapes)
            openvino.save_model(converted, path, compress_to_fp16=False)
        if dtype == "int8":
            path, dtype = self._openvino_int8(path), "f32"
        settings = {"INFERENCE_PRECISION_HINT": dtype, "INFERENCE_NUM_THREADS": self.threads}
        compiled = openvino.Core().compile_model(path, "CPU", {"PERFORMANCE_HINT": "LATENCY", **settings})
        request, arrays = compiled.create_infer_request(), list(self.arrays.values())
        return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    def _openvino_int8(self, source: Path) -> Path:
        path = self.folder / "int8-openvino.xml"
        if not path.exists():
            os.environ["NNCF_CI"] = "1"  # no usage reports
            import nncf

            samples, kind = (
                nncf.Dataset([list(self.arrays.values())]),
                nncf.ModelType.TRANSFORMER if self.workload.fusions else None,
            )
            quantized = nncf.quantize(openvino.Core().read_model(source), samples, subset_size=1, model_type=kind)
            openvino.save_model(quantized, path, compress_to_fp16=False)
        return path
