"""Other runtimes' products, float in and float out."""

from collections.abc import Callable

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def dynamic_quantize_matmul(weights: np.ndarray, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    """ONNX Runtime's INT8 product with constant weights, which get a symmetric scale per column."""
    scales = np.abs(weights).max(axis=0) / 127
    constants = {"b": np.rint(weights / scales).astype(np.int8), "scales": scales}
    graph = helper.make_graph(
        [helper.make_node("DynamicQuantizeMatMul", ["a", *constants], ["c"], domain="com.microsoft")],
        "product",
        [helper.make_tensor_value_info("a", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info("c", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda a: runtime.run(None, {"a": a})[0]
