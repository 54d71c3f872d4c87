"""Whole ONNX models in other runtimes. Each takes its inputs by name and gives the first output."""

import importlib.util
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import quantize_dynamic

Feed = Mapping[str, np.ndarray]
Runner = Callable[[Feed], np.ndarray]


def onnx_runtime(model: Path, threads: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    return lambda feed: session.run(None, feed)[0]


def quantised(model: Path, path: Path) -> Path:
    """ONNX Runtime's dynamic INT8, with a scale for each channel of the weights."""
    logging.disable(logging.WARNING)
    quantize_dynamic(model, path, per_channel=True)
    logging.disable(logging.NOTSET)
    return path


def openvino(model: Path, precision: str, example: Feed, threads: int) -> Runner:
    """`precision` is "f32" or "bf16". It is compiled for the example's shapes, as motune is."""
    if importlib.util.find_spec("openvino_telemetry"):
        raise SystemExit("importing OpenVINO would start its telemetry; run pip uninstall openvino-telemetry")
    from openvino import Core

    core = Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in example.items()})
    # Pinning would also bind this thread, on which the other contenders run.
    config = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(network, "CPU", config | {"PERFORMANCE_HINT": "LATENCY"}).create_infer_request()
    return lambda feed: request.infer(dict(feed), share_inputs=True)[0]
