"""Imports ONNX's `Attention` and `RotaryEmbedding` operators, which exporters write from opset 23 on, as IR ops.

Each rule gets the graph builder `e`, and then a node's inputs and attributes. Attention is expanded into two matrix
products with a softmax between them, and the tuner chooses each product's precision separately. An input is a `Value`
of the graph, or None if it is left out. A `Value` is always truthy, so `if mask` and `bias and ...` test only for None.
"""

from __future__ import annotations

import math

from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.indexing import gather
from motune.frontends.onnx.rules.products import product
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, where
from motune.ir.ops import require
from motune.ir.types import BOOL


@rule("Attention")
def attention(
    e: Importer,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
) -> list[Value]:
    """Returns the attention's output, the keys and the values with `past_k` and `past_v` prepended, and the scores.

    `qk_matmul_output_mode` selects the stage at which the scores are returned: raw, after the soft cap, after the bias,
    or after the softmax. `lengths` has the number of keys that are not padding, for each item of the batch.

    The mask, the causal and window limits, and `lengths` all become one additive bias on the scores. The softmax runs
    in the type of `q`, whatever `softmax_precision` asks for.
    """
    has_joined_heads = q.rank == 3
    if has_joined_heads:
        q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    require(bool(past_k) == bool(past_v), "past keys and past values go together")
    if past_k and past_v:
        k, v = decompositions.append(past_k, k, 2), decompositions.append(past_v, v, 2)
    batch, heads, queries, width = q.shape

    # As in the standard, the scale is applied before the product, which keeps the product from overflowing. The last
    # argument of `product`, 0 here and 1 below, gives each product its own key for the tuner.
    raw = product(e, q * (1 / math.sqrt(width) if scale is None else scale), _repeat_heads(k, heads).mT, 0)
    capped = softcap * (raw / softcap).apply("tanh") if softcap > 0 else raw

    keys = decompositions.positions(e, k.shape[2])
    lengths = lengths and lengths.reshape((batch, 1, 1, 1))
    # `first` is the position of the first query among the keys, and `ahead` is how far each key is after each query.
    first = past_k.shape[2] if past_k else lengths - queries if lengths else 0
    ahead = keys - (decompositions.positions(e, queries).reshape((queries, 1)) + first)
    # Each limit is a mask of the keys that a query may see.
    limits = [ahead < 1] if is_causal else []
    if right_window_size >= 0:
        limits.append(ahead < right_window_size + 1)
    if left_window_size >= 0:
        limits.append(ahead >= -left_window_size)
    if lengths:
        limits.append(keys < lengths)
    biases = [_as_bias(e, each, raw) for each in filter(None, [mask, *limits])]
    bias = sum(biases[1:], biases[0]) if biases else None
    # A query that may see no key gives zeros, where the softmax would give NaN.
    is_fully_masked = bias and bias.reduce("maximum", range(bias.rank)[-1:]).apply("equal", -math.inf)
    weights = decompositions.softmax(capped + _zero_where(is_fully_masked, bias) if bias else capped, [-1])
    y = _zero_where(is_fully_masked, product(e, weights.cast(v.dtype), _repeat_heads(v, heads), 1))
    stages = [raw, capped, capped + bias if bias else capped, _zero_where(is_fully_masked, weights)]

    if has_joined_heads:
        y = y.move_axis(1, 2).reshape((batch, queries, heads * y.shape[-1]))
    return [y.cast(q.dtype), k, v, stages[qk_matmul_output_mode]]


@rule("RotaryEmbedding")
def rotary_embedding(
    e: Importer,
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """Rotates pairs of elements of each head by angles that depend on the position.

    A pair is two neighbours if `interleaved`, and otherwise one element from each half of the rotated width.
    """
    require(x.rank == 4 or (x.rank == 3 and num_heads > 0), f"{x.op.type} needs an axis of heads, or num_heads")
    heads = x if x.rank == 4 else x.reshape((*x.shape[:2], num_heads, x.shape[2] // num_heads))
    width = rotary_embedding_dim or heads.shape[-1]
    if position_ids:
        cos, sin = gather(e, cos, position_ids), gather(e, sin, position_ids)
    fits = cos.rank == 3 and cos.shape == sin.shape and 2 * cos.shape[-1] == width
    require(fits, f"the angles {cos.op.type} and {sin.op.type} do not turn {width} elements at each position")

    # The two elements of each pair are put on a separate axis of extent 2. Reversing that axis swaps them, so the
    # rotation of (a, b) is `(a, b) * cos + (b, a) * (-sin, sin)`.
    pair, axis = ((width // 2, 2), -1) if interleaved else ((2, width // 2), -2)
    pairs = heads.sliced(-1, range(width)).reshape((*heads.shape[:3], *pair))
    # The angles broadcast over the heads, which are on axis 1 of a 4-D input, and otherwise on axis 2.
    lead = (cos.shape[0], 1, cos.shape[1]) if x.rank == 4 else (*cos.shape[:2], 1)
    cos, sin = (each.reshape((*lead, 1, width // 2)).move_axis(-2, axis) for each in (cos, sin))
    signs = e.literal([[-1], [1]], x.dtype).move_axis(-2, axis)
    rotated = (pairs * cos + pairs.sliced(axis, range(2)[::-1]) * (sin * signs)).reshape((*heads.shape[:3], width))
    return (rotated if width == heads.shape[-1] else heads.updated((0,) * 4, rotated)).reshape(x.shape)


def _split_heads(x: Value, heads: int) -> Value:
    """Rearranges (batch, length, heads × width) to (batch, heads, length, width)."""
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).move_axis(2, 1)


def _repeat_heads(x: Value, heads: int) -> Value:
    """Returns keys or values with each head repeated for the query heads that share it, for grouped-query attention."""
    return x if x.shape[1] == heads else decompositions.repeat(x, 1, heads // x.shape[1])


def _as_bias(e: Importer, mask: Value, scores: Value) -> Value:
    """Returns a mask as a term to add to the scores. A bool mask gives 0 where it is true, and -inf elsewhere.

    From opset 24 on, a mask with fewer entries than there are keys hides the remaining keys. Before opset 24, such a
    mask broadcasts.
    """
    bias = where(mask, e.literal(0, scores.dtype), -math.inf) if mask.dtype == BOOL else mask.cast(scores.dtype)
    if e.node.version < 24 or not bias.rank:
        return bias
    unchanged = [0] * (bias.rank - 1)
    return decompositions.pad(bias, [*unchanged, 0], [*unchanged, max(scores.shape[-1] - bias.shape[-1], 0)], -math.inf)


def _zero_where(condition: Value | None, x: Value) -> Value:
    """Returns `x` with zeros where `condition` holds. No op is added if `condition` is None, or constant and false."""
    return where(condition, 0, x) if condition and (condition.array is None or condition.array.any()) else x
