"""The CPU benchmark's peers, each as a function from nothing to its result. They need the `bench` extra."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

from benchmarks.workloads import Plain, Workload

Fail = onnxruntime.capi.onnxruntime_pybind11_state.Fail
Call = Callable[[], np.ndarray]


class Peers:
    """They get the exact shape, which suits them best. What is slow to build is kept in a folder."""

    def __init__(self, workload: Workload, folder: Path, threads: int, plain: torch.nn.Module | None = None):
        self.workload, self.folder, self.threads = workload, folder, threads
        self.plain, self.tensors = plain or Plain(workload).eval(), tuple(workload.inputs.values())
        self.arrays = workload.arrays
        folder.mkdir(parents=True, exist_ok=True)

    def entrants(self, int8: bool, fused: str) -> dict[str, Call]:
        """`fused` ends the name of ONNX Runtime on its transformer optimiser's graph."""
        suffix = " int8" * int8
        found = {f"OpenVINO{suffix}": self.openvino("int8" if int8 else "f32")}
        found[f"ONNX Runtime{suffix}"] = self.onnx_runtime(int8=int8)
        try:
            found |= {f"ONNX Runtime{suffix}{fused}": self.onnx_runtime(True, int8)} if self.workload.fusions else {}
        except Fail:
            print(f"{self.folder.name}: ONNX Runtime cannot load what its transformer optimiser wrote")
        if not int8:
            found |= {"OpenVINO bf16": self.openvino("bf16"), "torch.compile": self.torch_compile()}
            found["PyTorch eager"] = self.workload.eager
        return found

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
            import nncf

            samples, kind = (
                nncf.Dataset([list(self.arrays.values())]),
                nncf.ModelType.TRANSFORMER if self.workload.fusions else None,
            )
            quantized = nncf.quantize(openvino.Core().read_model(source), samples, subset_size=1, model_type=kind)
            openvino.save_model(quantized, path, compress_to_fp16=False)
        return path
