"""Models that skl2onnx writes, against scikit-learn's own predictions."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import motune
from tests.frontends.onnx.harness import normal

skl2onnx = pytest.importorskip("skl2onnx")

from sklearn import linear_model, preprocessing, svm  # noqa: E402
from sklearn.base import clone, is_classifier  # noqa: E402
from sklearn.compose import make_column_transformer  # noqa: E402
from sklearn.decomposition import PCA  # noqa: E402
from sklearn.feature_selection import SelectKBest  # noqa: E402
from sklearn.impute import SimpleImputer  # noqa: E402
from sklearn.neural_network import MLPClassifier, MLPRegressor  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402

X, UNSEEN = 3 * normal(90, 6) + 1, 3 * normal(40, 6) + 1
TARGETS = X @ normal(6, 3) + normal(90, 3)
LABELS = np.array([-4, 7, 20])
SCALED_LOGISTIC = make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())


def export(folder, estimator, x, y, zipmap=False):
    with warnings.catch_warnings(action="ignore"):
        fitted = clone(estimator).fit(x, y)
        has_map = is_classifier(fitted) and hasattr(fitted, "predict_proba")
        model = skl2onnx.to_onnx(fitted, x[:1], options={"zipmap": zipmap} if has_map else None)
    onnx.save(model, folder / "m.onnx")
    return fitted, folder / "m.onnx"


def run(path, x):
    return [*motune.compile(path, (x,), threads=1)(x).values()]


def assert_close(result, expected):
    np.testing.assert_allclose(result, np.reshape(expected, (len(expected), -1)), 1e-4, 2e-5)


@pytest.mark.parametrize(
    ("estimator", "targets"),
    [
        (linear_model.LinearRegression(), 0),
        (linear_model.LinearRegression(fit_intercept=False), slice(3)),
        (linear_model.Ridge(), slice(3)),
        (svm.LinearSVR(), 0),
        (MLPRegressor(hidden_layer_sizes=(8,), max_iter=20, random_state=0), 0),
    ],
)
def test_regressors(tmp_path, estimator, targets):
    fitted, path = export(tmp_path, estimator, X, TARGETS[:, targets])
    assert_close(*run(path, UNSEEN), fitted.predict(UNSEEN))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("estimator", "dtype"),
    [
        (SCALED_LOGISTIC, np.float32),
        (SCALED_LOGISTIC, np.float64),
        (linear_model.LogisticRegression(), np.int64),
        (svm.LinearSVC(), np.float32),
        (linear_model.RidgeClassifier(), np.float32),
        (make_pipeline(preprocessing.MinMaxScaler(), MLPClassifier((8,), max_iter=50, random_state=0)), np.float32),
    ],
)
def test_classifiers(tmp_path, estimator, dtype, classes):
    fitted, path = export(tmp_path, estimator, X.astype(dtype), LABELS[TARGETS[:, :classes].argmax(1)])
    labels, scores = run(path, x := UNSEEN.astype(dtype))
    np.testing.assert_array_equal(labels, fitted.predict(x), strict=True)
    score = fitted.predict_proba if hasattr(fitted, "predict_proba") else fitted.decision_function
    assert_close(scores, score(x))


@pytest.mark.parametrize(
    "estimator",
    [
        preprocessing.StandardScaler(),
        preprocessing.MinMaxScaler(clip=True),
        preprocessing.RobustScaler(),
        preprocessing.Normalizer("l1"),
        preprocessing.Normalizer("l2"),
        preprocessing.Binarizer(threshold=0.5),
        SimpleImputer(missing_values=0.0),
        SelectKBest(k=3),
        PCA(2),
        make_column_transformer((preprocessing.MaxAbsScaler(), [4, 1]), ("passthrough", [2])),
    ],
)
def test_transformers(tmp_path, estimator):
    fitted, path = export(tmp_path, estimator, X, TARGETS.argmax(1))
    x = np.concatenate([UNSEEN, 0 * UNSEEN[:1]])
    assert_close(*run(path, x), fitted.transform(x))


def test_a_pipeline_is_tuned_saved_and_takes_new_batches(tmp_path):
    pipeline = make_pipeline(SimpleImputer(), *SCALED_LOGISTIC)
    fitted, path = export(tmp_path, pipeline, X, LABELS[TARGETS.argmax(1)])
    x = np.where(UNSEEN > 5, np.nan, UNSEEN)
    assert "matmul" in str(motune.trace(path, (x,)))
    motune.tune(path, [(x,)], budget=1e-5, threads=1).save(tmp_path / "m.motune")
    labels, scores = motune.load(tmp_path / "m.motune")(x[:7]).values()
    np.testing.assert_array_equal(labels, fitted.predict(x[:7]))
    assert_close(scores, fitted.predict_proba(x[:7]))


@pytest.mark.parametrize(
    ("labels", "zipmap", "way_out"),
    [(LABELS, True, "options={'zipmap': False}"), (np.array(["a", "b", "c"]), False, "integer labels")],
)
def test_maps_and_strings_are_refused_with_the_way_out(tmp_path, labels, zipmap, way_out):
    _, path = export(tmp_path, SCALED_LOGISTIC, X, labels[TARGETS.argmax(1)], zipmap)
    with pytest.raises(motune.MotuneError, match=way_out):
        run(path, X)


def one_node(folder, operator, domain="ai.onnx.ml", opset=1, **attributes):
    outputs = ["label", "y"] if operator == "LinearClassifier" else ["y"]
    node = helper.make_node(operator, ["x"], outputs, domain=domain, **attributes)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    model = helper.make_model(
        helper.make_graph([node], "g", [x], [y]), opset_imports=[helper.make_opsetid(domain, opset)]
    )
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def test_the_max_norm_is_the_standards(tmp_path):
    x = np.array([[1, -8, 2], [0, 0, 0], [-1, -2, -4]], np.float32)
    assert_close(*run(one_node(tmp_path, "Normalizer", norm="MAX"), x), [[0.5, -4, 1], [0, 0, 0], [1, 2, 4]])


@pytest.mark.parametrize(
    ("operator", "attributes", "cause"),
    [
        ("LinearClassifier", {"coefficients": [1.0] * 6, "classlabels_ints": [0, 1]}, "for each of 2 classes"),
        ("LinearClassifier", {"coefficients": [1.0], "classlabels_ints": [0], "post_transform": "PROBIT"}, "PROBIT"),
        ("LinearRegressor", {"coefficients": [1.0] * 6, "post_transform": "LOGISTIC"}, "LOGISTIC"),
        ("LinearRegressor", {"coefficients": [1.0] * 6, "intercepts": [1.0, 2.0]}, "2 intercepts"),
        ("Scaler", {"offset": [1.0] * 2, "scale": [1.0] * 2}, "2 values for 6 features"),
        ("Imputer", {"imputed_value_int64s": [1]}, "0 values for 6 features"),
        ("SVMRegressor", {}, "ai.onnx.ml.SVMRegressor: node 1"),
        ("Relu", {}, "ai.onnx.ml.Relu: node 1"),
        ("Normalizer", {"domain": "", "opset": 17}, "Normalizer: node 1"),
        ("Normalizer", {"opset": 9}, "as of ai.onnx.ml opset 9"),
    ],
)
def test_refusals(tmp_path, operator, attributes, cause):
    with pytest.raises(motune.MotuneError, match=cause):
        run(one_node(tmp_path, operator, **attributes), X)
