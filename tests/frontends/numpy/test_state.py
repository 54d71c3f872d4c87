"""State outside the arguments: what is frozen, what may change, and what is refused."""

import argparse
import datetime
import functools
import itertools
import os
import pickle
import queue
import random
import secrets
import sys
import threading
import time
import warnings
from collections import UserDict
from random import Random

import numpy as np
import pytest
import scipy.stats

import motune
from motune.frontends.numpy.proxies import Proxy
from tests.frontends.harness import assert_compiles, assert_refused, assert_same, normal

X, W = normal(4, 4), normal(4, 4, seed=1)
SETTINGS = {"scale": 2.0, "activation": np.tanh, "shifts": [1, 2]}
LAYERS = [W, W.T]


class Table(dict):
    pass


class Slotted(BaseException):
    __slots__ = ("h",)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A module of an installed package."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "vendor.py").write_text(
        "SCALE = 2.0\nkept = None\ndef keep(x):\n    global kept\n    kept = (1, [x], x)\n"
    )
    monkeypatch.syspath_prepend(folder)
    yield __import__("vendor")
    del sys.modules["vendor"]


@pytest.mark.parametrize("make", [argparse.Namespace, lambda: argparse.Namespace(h=0), threading.local, Slotted, Table])
@pytest.mark.parametrize("fails", [False, True])
def test_a_write_to_any_object_is_refused_and_leaves_no_proxy(make, fails):
    state = make()

    def step(x):
        state.h = np.tanh(x)
        return x.tolist() if fails else x

    assert_refused(step, X, match="tolist" if fails else "keeps")
    assert not isinstance(getattr(state, "h", None), Proxy)


def test_so_is_one_through_a_library(installed):
    waiting = queue.Queue()
    assert "x + 1" in assert_refused(lambda x: waiting.put(x + 1), X, match="outlives the call")
    assert_same(waiting.get(), X + 1)
    assert_refused(lambda x: installed.keep(x), X, match="outlives the call")
    assert_same(installed.kept, (1, [X], X))
    assert_refused(lambda x: setattr(installed, "kept", x), X, match="keeps a traced value in kept")
    assert_refused(lambda x: setattr(np, "kept", x), X, match=r"sets numpy\.kept")


def test_a_constant_that_is_left_in_a_shared_object_is_a_real_array():
    cache = threading.local()

    def masked(x):
        cache.mask = np.tri(4)
        return x * cache.mask

    motune.trace(masked, (X,))
    assert type(cache.mask) is np.ndarray


def counting(use):
    state = argparse.Namespace(calls=0, rate=1.0, seen=[], flag=True)

    def program(x):
        state.calls += 1
        state.rate *= 0.999
        state.seen.append(x.shape)
        state.flag = not state.flag
        return use(x, state)

    return program


@pytest.mark.parametrize(
    "use",
    [
        lambda x, state: x * (state.calls < 1000),
        lambda x, state: x / 2 if state.calls % 100 == 0 else x,
        lambda x, state: -x if state.calls == 777 else x,
        lambda x, state: x * (state.rate > 0.1),
        lambda x, state: x + (len(state.seen) > 50),
        lambda x, state: x * state.flag,
        lambda x, state: (x, state.calls),
    ],
)
def test_state_that_later_calls_compute_with_is_refused(use):
    assert_refused(counting(use), np.zeros(3), match=r"changes state\.calls")


def test_state_that_changes_no_result_is_allowed():
    masks = {}

    def use(x, state):
        began = time.perf_counter()
        if len(x) not in masks:
            masks[len(x)] = np.tri(len(x))
        if state.calls % 100 == 0:
            print(f"{datetime.datetime.now():%H:%M}: {x.sum()} after {time.perf_counter() - began:.1f} s")
        return x * masks[len(x)]

    assert assert_compiles(counting(use), X).fallbacks == 0


TICKS, BITS, BEGAN = itertools.count(), np.random.PCG64(0), time.time()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda: next(TICKS) < 1000, "iterator"),
        (lambda: time.time() < BEGAN + 3600, "reads a clock"),
        (lambda: datetime.date.today().year, "reads a clock"),
        (lambda: Random().random() < 2, "random draw"),
        (lambda: random.SystemRandom().random() < 2, "random draw"),
        (lambda: np.random.RandomState().rand() < 2, "random draw"),
        (lambda: np.random.Generator(np.random.Philox()).random() < 2, "random draw"),
        (lambda: np.random.Generator(BITS).random() < 2, "random draw"),
        (lambda: np.random.default_rng(np.random.SeedSequence()).random() < 2, "random draw"),
        (lambda: secrets.randbelow(10**9) > 0, "random draw"),
        (lambda: len(os.urandom(4)), "random draw"),
        (lambda: scipy.stats.norm.rvs() < 99, "draws random numbers"),
    ],
)
def test_values_that_change_from_call_to_call_are_refused(value, cause):
    assert_refused(lambda x: x * value(), X, match=cause)


def test_a_seeded_generator_is_a_constant():
    def program(x):
        state = np.random.RandomState(seed=3)
        assert isinstance(state, np.random.RandomState)
        return x * Random(1).random() + state.rand(4) + np.random.Generator(np.random.PCG64(2)).random()

    assert_compiles(program, X)


def test_constants_in_a_librarys_objects_are_taken_once(installed, monkeypatch):
    options, table = argparse.Namespace(scale=2.0, w=W.copy()), UserDict(shift=Table(by=1.0))
    monkeypatch.setenv("GAIN", "3")

    def program(x):
        return x @ options.w * options.scale * installed.SCALE * int(os.environ["GAIN"]) + table["shift"]["by"]

    compiled, expected = motune.compile(program, (X,)), program(X)
    options.w[:], options.scale, installed.SCALE, table["shift"]["by"] = 0, 5.0, 5.0, 5.0
    monkeypatch.setenv("GAIN", "5")
    assert_same(compiled(X[:2]), expected[:2])


def layers(x):
    for w in LAYERS:
        x = SETTINGS["activation"](x @ w) * SETTINGS["scale"] + sum(SETTINGS["shifts"])
    return x


def test_so_are_those_of_a_function_that_is_passed(monkeypatch):
    compiled, expected = motune.compile(lambda f, x: (f(x), f), (layers, X)), layers(X)
    monkeypatch.setitem(SETTINGS, "scale", 7.0)
    result, function = compiled(layers, X[:2])
    assert_same(result, expected[:2])
    assert function is layers


def test_a_pickled_copy_has_the_originals_constants(monkeypatch):
    expected, data = layers(X), pickle.dumps(motune.compile(layers, (X,)))
    monkeypatch.setitem(globals(), "SETTINGS", {"scale": 9.0, "activation": np.sin, "shifts": []})
    assert_same(pickle.loads(pickle.dumps(pickle.loads(data)))(X[:2]), expected[:2])
    monkeypatch.setitem(globals(), "LAYERS", [W])
    with pytest.raises(motune.MotuneError, match=r"LAYERS has changed .* this unpickled copy cannot compile"):
        pickle.loads(data)(X[:2])


def test_a_class_may_have_properties_with_the_names_of_a_types():
    class Named:
        scale = 2.0
        __name__ = property(lambda self: "named")
        __doc__ = functools.cached_property(lambda self: "text")

    named = Named()
    assert_compiles(lambda x: x * named.scale * len(named.__name__), X)


def test_state_is_refused_on_the_branch_that_computes_with_it():
    compiled = motune.compile(counting(lambda x, state: x if x[0] > 0 else x * (state.calls < 9)), (np.ones(2),))
    with pytest.raises(motune.MotuneError, match=r"changes state\.calls"):
        compiled(-np.ones(2))


def test_state_is_checked_on_a_branch_that_cannot_be_traced():
    def on_the_other_branch(compute):
        program = counting(lambda x, state: x if x[0] > 0 else compute(np.unique(x), state))
        return motune.compile(program, (np.ones(2),))(-np.ones(2))

    assert_same(on_the_other_branch(lambda x, state: x * 2), np.array([-2.0]))
    with pytest.raises(motune.MotuneError, match="changes from call to call"):
        on_the_other_branch(lambda x, state: x * (state.calls < 9))


def test_state_is_checked_on_the_path_that_a_warning_takes():
    def program(x, state):
        with warnings.catch_warnings(record=True, action="always") as heard:
            y = np.log(x)
        return x * (state.calls < 9) if heard else y

    with pytest.raises(motune.MotuneError, match="changes from call to call"):
        motune.compile(counting(program), (np.ones(2),))(-np.ones(2))
