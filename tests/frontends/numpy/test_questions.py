"""Questions that a proxy must answer as the real value would: identity, type and text."""

import logging
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest

import motune
from motune.errors import BranchError, LinAlgError
from tests.frontends.harness import assert_compiles, assert_refused, assert_same, normal

X, Y, TRAINING = normal(3, 3), normal(3, 3, seed=1), normal(3, 3, seed=2)


def gram(x, y):
    return x @ y.T + (np.eye(3) if x is y else 0)


@pytest.mark.parametrize(
    "function",
    [
        gram,
        lambda x, y: x - y * (x is not y),
        lambda x, y: x * len({id(x), id(y)}),
        lambda x, y: x * any(each is y for each in [x]),
        lambda x, y: x * operator.is_(np.asarray(x), y),
    ],
)
@pytest.mark.parametrize("sample", [(X, Y), (X, X), (X, X.copy())])
def test_identity_is_a_condition_of_the_trace(function, sample):
    compiled = motune.compile(function, sample)
    for call in ((Y, X), (Y, Y), (Y, Y.copy())):
        assert_same(compiled(*call), function(*call))
    assert compiled.fallbacks == (2 if sample[0] is sample[1] else 1)


@pytest.mark.parametrize("sample", [X, TRAINING])
def test_an_argument_may_be_one_of_the_constants(sample):
    def kernel(x):
        return gram(x, TRAINING)

    compiled = motune.compile(kernel, (sample,))
    for x in (Y, TRAINING, TRAINING.copy()):
        assert_same(compiled(x), kernel(x))


def test_copies_keep_the_condition(tmp_path):
    compiled = motune.compile(gram, (X, Y))
    assert_same(pickle.loads(pickle.dumps(compiled))(X, X), gram(X, X))
    compiled.save(tmp_path / "gram.motune")
    loaded = motune.load(tmp_path / "gram.motune")
    assert_same(loaded(Y, X), gram(Y, X))
    with pytest.raises(BranchError, match=r"test_questions\.py:\d+: .* one object"):
        loaded(X, X)


def test_a_program_that_does_not_ask_takes_one_array_twice():
    unset = object()

    def product(x, y, bias=unset, scale=None):
        return x @ y if bias is unset and scale is None and x is not unset else x

    assert assert_compiles(product, X, X, sample=(X, Y)).fallbacks == 0


def test_a_traced_bool_is_true_or_false():
    def function(x, y):
        return x * (np.allclose(x, y) is True) + ((x.sum() > 0) is np.True_)

    for call in ((X, X.copy()), (-X, Y)):
        assert_compiles(function, *call, sample=(X, Y))


def test_what_python_leaves_open_is_refused():
    assert_refused(lambda s, t: s is t, 1.0, 1.0, match="compare them with ==")
    assert_refused(lambda x: np.ascontiguousarray(x) is x, X, match="may or may not be one object")


def test_types_are_those_of_the_real_values():
    def function(x, s):
        kinds = type(x) is np.ndarray, type(s) is float, type(x.sum()).__name__, {bool: 1}[type(s > 0)]
        return kinds, hasattr(s, "__array__"), hasattr(s, "is_integer"), hasattr(x.sum(), "dot")

    assert_compiles(function, X, 2.0)


def label(value):
    return f"loss {value:.3f}"


def test_text_may_be_printed_logged_and_raised(caplog):
    def function(x, verbose):
        loss, figures = x.sum(), {}
        message = label(loss) + "!"
        figures["loss"] = f"{loss}"
        if verbose:
            print(message, x, "{}".format(loss), figures, sep="\n" if verbose else " ")  # noqa: UP032
            print(", ".join(str(v) for v in x[0]), [repr(v) for v in x[1]])
        logging.getLogger("fit").warning("loss %s", loss)
        assert loss == loss, f"bad {loss}"
        return x * len(str(TRAINING[0] > 0))

    assert_compiles(function, X, True)
    assert caplog.records[0].args == (X.sum(),)


def by_variable(x):
    text = label(x.sum())
    if text.endswith("nan"):
        return 0 * x
    return x


def into_an_array(x):
    x[0] = len(repr(x[0, 0]))


@pytest.mark.parametrize(
    "function",
    [
        by_variable,
        into_an_array,
        lambda x: x * ("inf" in str(x)),
        lambda x: x if str(x[0, 0])[0] == "-" and x.ndim else -x,
        lambda x: x * len({f"{v}" for v in x[0]}),
        lambda x: label(x.sum()),
    ],
)
def test_text_cannot_be_computed_with(function):
    assert_refused(function, X, match="text of a traced value")


def test_a_comprehension_is_no_handler(tmp_path):
    motune.compile(lambda x: [np.linalg.inv(x) for _ in range(1)], (X,)).save(tmp_path / "f.motune")
    with pytest.raises(LinAlgError):
        motune.load(tmp_path / "f.motune")(np.zeros((3, 3)))


def test_two_products_on_a_line_are_two_sites_without_columns():
    script = "import motune, numpy; print(len(motune.compile(lambda x: x @ x @ x, (numpy.eye(3),)).report.sites))"
    command = [sys.executable, "-X", "no_debug_ranges", "-B", "-c", script]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "2\n"
