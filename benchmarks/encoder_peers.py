"""The usual ways to run an encoder on a CPU: transformers, ONNX Runtime and OpenVINO, on padded batches."""

import importlib
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx
import torch

from s1rt.runtime.backends.ort.session import onnx_runtime
from s1rt.scoring.arrays import Array, Floats

Peer = Callable[[Mapping[str, Array]], Floats]
"""From a tokenizer's padded batch to logits."""
TRANSFORMERS, ORT, OPENVINO, ORT_INT8 = "transformers", "ORT", "OpenVINO", "ORT INT8"


def open_peers(model: Any, sample: Mapping[str, Array], folder: Path, threads: int) -> dict[str, Peer]:
    """Convert a transformers model for each peer. OpenVINO is left out unless it is installed."""
    onnx_runtime()  # which turns its telemetry off
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    torch.set_num_threads(threads)

    @torch.inference_mode()
    def eager(batch: Mapping[str, Array]) -> Floats:
        logits: Floats = model(**{name: torch.from_numpy(ids) for name, ids in batch.items()}).logits.numpy()
        return logits

    plain, fused, int8 = (str(folder / f"{name}.onnx") for name in ("plain", "fused", "int8"))
    _export(model, sample, plain)
    sizes = model.config.num_attention_heads, model.config.hidden_size
    optimize_model(plain, "bert", *sizes, opt_level=1).save_model_to_file(fused)
    floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # the type of fused operators is not inferred
    quantize_dynamic(fused, int8, weight_type=QuantType.QInt8, extra_options=floats)
    peers = {TRANSFORMERS: eager, ORT: _session(fused, threads), ORT_INT8: _session(int8, threads)}
    return peers | ({OPENVINO: _openvino(plain, threads)} if find_spec("openvino") else {})


def _export(model: Any, sample: Mapping[str, Array], path: str) -> None:
    """Export by TorchScript, since the optimiser knows its patterns."""

    class ByPosition(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> Any:
            return self.model(**dict(zip(sample, inputs, strict=True))).logits

    axes = {name: {0: "texts", 1: "tokens"} for name in sample}
    inputs = tuple(map(torch.from_numpy, sample.values()))
    torch.onnx.export(
        ByPosition().eval(),
        inputs,
        path,
        input_names=[*sample],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def _session(path: str, threads: int) -> Peer:
    options = onnx_runtime().SessionOptions()
    options.intra_op_num_threads = threads
    session = onnx_runtime().InferenceSession(path, options, providers=["CPUExecutionProvider"])
    types = {each.name: "int32" if "32" in each.type else "int64" for each in session.get_inputs()}
    return lambda batch: session.run(None, {name: batch[name].astype(kind) for name, kind in types.items()})[
        0
    ]


def _openvino(path: str, threads: int) -> Peer:
    # By default it would compute in BF16 on a CPU that can.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = importlib.import_module("openvino").Core().compile_model(path, "CPU", settings)
    request, names = compiled.create_infer_request(), [each.any_name for each in compiled.inputs]
    return lambda batch: request.infer({name: batch[name] for name in names})[0]
