"""Other runtimes' products, float in and float out."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

#: An operator's name, its attributes and its constants.
Node = tuple[str, dict[str, int], list[np.ndarray]]
Products = Callable[[np.ndarray], list[np.ndarray]]


def dynamic_quantize_matmul(weights: np.ndarray, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    """ONNX Runtime's INT8 product with constant weights, which get a symmetric scale per column."""
    scales = np.abs(weights).max(axis=0) / 127
    run = _session([("DynamicQuantizeMatMul", {}, [np.rint(weights / scales).astype(np.int8), scales])], threads)
    return lambda a: run(a)[0]


def matmul_n_bits(weights: Sequence[np.ndarray], bits: int, by_table: bool = False) -> Products:
    """Its low-bit product with each matrix, at one thread: groups of 128, a scale each, and int8 arithmetic.

    `by_table` asks for its own T-MAC kernel, which is off by default.
    """

    def node(matrix: np.ndarray) -> Node:
        (depth, columns), middle = matrix.shape, 1 << bits - 1
        groups = np.ascontiguousarray(matrix.T).reshape(columns, -1, 128)
        scales = np.abs(groups).max(axis=-1, keepdims=True) / middle
        codes = np.clip(np.rint(groups / scales) + middle, 0, 2 * middle - 1).astype(np.uint8)
        packed = sum(codes[..., n :: 8 // bits] << n * bits for n in range(8 // bits))
        attributes = {"K": depth, "N": columns, "bits": bits, "block_size": 128, "accuracy_level": 4}
        return "MatMulNBits", attributes, [packed, scales[..., 0]]

    return _session([*map(node, weights)], 1, {"mlas.use_lut_gemm": str(int(by_table))})


def _session(nodes: Sequence[Node], threads: int, settings: Mapping[str, str] | None = None) -> Products:
    """Every node reads the one input."""
    constants = [
        [numpy_helper.from_array(array, f"w{n}_{k}") for k, array in enumerate(arrays)]
        for n, (_, _, arrays) in enumerate(nodes)
    ]
    graph = helper.make_graph(
        [
            helper.make_node(name, ["a", *(x.name for x in own)], [f"c{n}"], domain="com.microsoft", **attributes)
            for n, ((name, attributes, _), own) in enumerate(zip(nodes, constants, strict=True))
        ],
        "products",
        [helper.make_tensor_value_info("a", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info(f"c{n}", TensorProto.FLOAT, None) for n in range(len(nodes))],
        [x for own in constants for x in own],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda a: runtime.run(None, {"a": a})
