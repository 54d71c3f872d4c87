"""Small models, written in ONNX's own text form."""

import numpy as np
import onnx
from onnx import numpy_helper


def save(path, text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "vendor": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.save(model, path)
    return path


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


TABLE, POSITIONS, HEAD = normal(50, 32), normal(16, 32), normal(24, 32)

#: Its shapes are computed as the TorchScript exporter computes them, and its last weight needs rearranging.
ENCODER = """
encoder (int64[batch, length] ids, float[batch, length] mask) => (float[batch, length, 24] hidden, float[batch, 24] sum)
<int64 one = {1}, int64[1] zero = {0}, int64[1] middle = {1}, int64[2] heads = {4, 8}, int64[3] flat = {0, 0, -1}>
{
    shape = Shape(ids)
    length = Gather(shape, one)
    end = Unsqueeze(length, zero)
    places = Slice(positions, zero, end)
    ["lookup"] words = Gather(table, ids)
    x = Add(words, places)
    split = Concat<axis = 0>(shape, heads)
    apart = Reshape(x, split)
    q = Transpose<perm = [0, 2, 1, 3]>(apart)
    k = Transpose<perm = [0, 2, 3, 1]>(apart)
    ["scores"] scores = MatMul(q, k)
    both = Constant<value_ints = [1, 2]>()
    bias = Unsqueeze(mask, both)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    mixed = MatMul(weights, q)
    turned = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Reshape(turned, flat)
    doubled = Add(head, head)
    projection = Transpose(doubled)
    ["project"] hidden = MatMul(joined, projection)
    sum = ReduceSum<keepdims = 0>(hidden, middle)
}
"""


def save_encoder(folder):
    return save(folder / "encoder.onnx", ENCODER, table=TABLE, positions=POSITIONS, head=HEAD)


def encode(ids, mask):
    q = (TABLE[ids] + POSITIONS[: ids.shape[1]]).astype(float).reshape(*ids.shape, 4, 8).swapaxes(1, 2)
    weights = np.exp(q @ q.mT + mask[:, None, None])
    hidden = (weights / weights.sum(-1, keepdims=True) @ q).swapaxes(1, 2).reshape(*ids.shape, 32) @ (2 * HEAD.T)
    return {"hidden": hidden, "sum": hidden.sum(1)}


def tokens(batch=3, length=10, seed=0):
    return {"ids": np.random.default_rng(seed).integers(0, 50, (batch, length)), "mask": normal(batch, length)}


def error(results, expected):
    assert list(results) == list(expected)
    return max(np.linalg.norm(results[name] - value) / np.linalg.norm(value) for name, value in expected.items())
