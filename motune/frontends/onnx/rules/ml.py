"""Imports the linear models and preprocessing operators of the `ai.onnx.ml` domain, which skl2onnx writes, as IR ops.

Each rule gets the graph builder `e`, and then a node's inputs and attributes. These operators keep their weights in
attributes: `reading.py` has converted each list of floats to a `Constant`, which `e.add` puts in the graph. `e.matmul`
adds a matrix product whose precision the tuner chooses.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.indexing import gather
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, where
from motune.ir.ops import Constant, require
from motune.ir.types import DTYPES, INDEX

_FLOAT = DTYPES["f32"]


@rule("LinearRegressor")
def linear_regressor(
    e: Importer,
    x: Value,
    *,
    coefficients: Constant,
    intercepts: Constant | None = None,
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    require(post_transform == "NONE", f"the post_transform {post_transform!r} is not supported")
    return _scores(e, x, coefficients, intercepts, targets)


@rule("LinearClassifier")
def linear_classifier(
    e: Importer,
    x: Value,
    *,
    coefficients: Constant,
    classlabels_ints: Sequence[int],
    intercepts: Constant | None = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    """Returns the predicted labels, and the scores after `post_transform`.

    `multi_class` is ignored, since it only tells how the model was trained. There must be a row of coefficients for
    each class. A binary classifier with a single row is refused, since the standard does not define its scores.
    """
    is_known = post_transform in ("NONE", "LOGISTIC", "SOFTMAX")
    require(is_known, f"the post_transform {post_transform!r} is not supported")
    require(len(classlabels_ints) > 1, "it needs at least two classes")
    scores = _scores(e, x, coefficients, intercepts, len(classlabels_ints))
    best = decompositions.arg_extreme(scores, "maximum", [1]).squeeze([1])
    labels = decompositions.gather(e.literal(classlabels_ints, INDEX), 0, best)
    if post_transform == "SOFTMAX":
        return [labels, decompositions.softmax(scores, [1])]
    return [labels, decompositions.sigmoid(scores) if post_transform == "LOGISTIC" else scores]


def _scores(e: Importer, x: Value, coefficients: Constant, intercepts: Constant | None, count: int) -> Value:
    """Returns `x @ coefficients.T + intercepts` in float32, with a column for each of `count` classes or targets."""
    _require_rows(x)
    rows, weights = x.reshape((1, x.size)) if x.rank == 1 else x, Value(e, e.add(coefficients))
    features = rows.shape[1]
    require(
        weights.size == count * features,
        f"it has {weights.size} coefficients, and needs a row of {features} for each of {count} classes or targets",
    )
    scores = e.matmul(rows.cast(_FLOAT), weights.reshape((count, weights.size // count)).mT)
    # For a model without intercepts, skl2onnx writes one zero, however many targets there are.
    if intercepts is None or not intercepts.value.any():
        return scores
    require(intercepts.value.size == count, f"it has {intercepts.value.size} intercepts, and needs {count}")
    return scores + Value(e, e.add(intercepts))


@rule("Scaler")
def scaler(e: Importer, x: Value, *, offset: Constant, scale: Constant) -> Value:
    x = _as_float(x)
    return ((x - _per_feature(Value(e, e.add(offset)), x)) * _per_feature(Value(e, e.add(scale)), x)).cast(_FLOAT)


@rule("Normalizer")
def normalizer(e: Importer, x: Value, *, norm: str = "MAX") -> Value:
    """Divides each row by its norm, unless that is zero.

    `MAX` is the largest entry, as the standard says. scikit-learn uses the largest magnitude instead.
    """
    require(norm in ("MAX", "L1", "L2"), f"the norm {norm!r} is not supported")
    _require_rows(x)
    x = _as_float(x)
    length = x.reduce("maximum", [-1]) if norm == "MAX" else decompositions.norm(x, 1 if norm == "L1" else 2, [-1])
    return (x / where(length.apply("equal", 0), 1, length)).cast(_FLOAT)


@rule("Binarizer")
def binarizer(e: Importer, x: Value, *, threshold: float = 0.0) -> Value:
    return (_as_float(x) > threshold).cast(x.dtype)


@rule("Imputer")
def imputer(
    e: Importer,
    x: Value,
    *,
    imputed_value_floats: Constant | None = None,
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    """Replaces the entries that equal the marker for a missing value with the imputed value for their feature."""
    if x.dtype.kind != "f":
        values, is_missing = e.literal(imputed_value_int64s, INDEX), x.apply("equal", replaced_value_int64)
    else:
        values = e.literal((), _FLOAT) if imputed_value_floats is None else Value(e, e.add(imputed_value_floats))
        is_missing = x.is_nan if math.isnan(replaced_value_float) else x.apply("equal", replaced_value_float)
    return where(is_missing, _per_feature(values, x), x)


@rule("ArrayFeatureExtractor")
def extract_features(e: Importer, x: Value, indices: Value) -> Value:
    """Gathers along the last axis. A vector gives a matrix of one row.

    The standard does not specify that shape, but runtimes agree on it and skl2onnx relies on it.
    """
    return gather(e, x.reshape((1, x.size)) if x.rank == 1 else x, indices.reshape((indices.size,)), axis=-1)


def _require_rows(x: Value) -> None:
    require(x.rank in (1, 2), f"it takes one row of features or a matrix of them, and not {x.op.type}")


def _as_float(x: Value) -> Value:
    return x if x.dtype.kind == "f" else x.cast(_FLOAT)


def _per_feature(values: Value, x: Value) -> Value:
    """Returns `values` in the dtype of `x`, after checking that each feature has a value, or all share one."""
    _require_rows(x)
    require(values.size in (1, x.shape[-1]), f"it has {values.size} values for {x.shape[-1]} features")
    return values.cast(x.dtype)
