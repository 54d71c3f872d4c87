"""Random small programs that mix NumPy's calls with Python's own features, compiled and compared with Python.

    python -m tests.frontends.numpy.differential 0 20000 [--sizes]

Each program is traced on one call, and run on others, edge values among them. A refusal is no fault, and any other
difference is. The data is small multiples of a power of two, so sums are exact in any order and decisions have no ties.
With `--sizes`, the matrices' side changes from call to call, and so does the program's int.
"""

import copy
import gc
import math
import random
import re
import sys
import warnings
from collections import Counter

import numpy as np

import motune

PRELUDE = """
import argparse, math, time, warnings
import numpy as np
import scipy.special
W = np.arange(16.0).reshape(4, 4) % 5 - 2
settings = argparse.Namespace(scale=2.0, calls=0, table=W.T + 1)
history = []

def program(a, b, h, u, k, s, t, terms):
    n, c = int(k[0, 0]), a[0, 1]
"""
#: The variables at the start, by kind: float matrices, integer ones, Python's floats and ints, and NumPy's scalars. An
#: R is rounded, so nothing may be decided by one. A slot such as {F} takes any variable of its kind.
START = {"F": ["a", "b", "h"], "I": ["u", "k"], "P": ["s", "t"], "N": ["n"], "S": ["c"], "R": []}
CHOICES = {
    "axis": ["0", "1", "-1"],
    "index": ["0", "1", "-1", "2"],
    "int": ["0", "1", "2", "3", "-1", "7", "255", "300", "-200", "2**31", "2**62"],
    "small": ["1", "2", "3", "-2"],
    "float": ["0.0", "0.5", "2.0", "-1.0", "4.0"],
    "compare": ["<", "<=", ">", ">=", "==", "!="],
    "op": ["+", "-", "*"],
    "dtype": ["np.float32", "np.float64"],
    "narrow": ["np.int8", "np.uint8", "np.int32", "np.int64"],
    "state": ["over='raise'", "divide='raise'", "invalid='raise'", "under='raise'", "all='raise'", "all='ignore'"],
    "error": ["ArithmeticError", "ValueError", "ZeroDivisionError", "OverflowError", "IndexError", "Exception"],
    "ufunc": ["exp", "log", "sqrt", "tanh", "log1p", "reciprocal", "arctan", "expm1", "cosh", "arcsin", "log2"],
    "math": ["exp", "log", "sqrt", "tanh", "log1p", "sinh", "acos", "atanh", "cos"],
}
EXPRESSIONS = {
    "F": """
        {F} {op} {F} ; {F} {op} {P} ; {F} {op} {I} ; {S} * {F} ; {F} * {N} ; {F} @ {F} ; ({P} * {F}) @ {F} ; {F} @ W
        {P} * ({F} @ {F}.T) ; {F} - {F} @ ({F} * {float}) ; np.einsum('ij,jk,k->i', {F}, {F}, {F}[0]) + 0 * W
        {F}.T ; {F}[::-1] ; -{F} ; abs({F}) ; {F} ** 2 ; np.maximum({F}, {P}) ; np.fmin({F}, {F}) ; np.floor({F})
        np.where({F} {compare} {F}, {F}, {P}) ; np.where({I} {compare} {int}, {F}, {float}) ; np.clip({F}, {P}, 3)
        {F} - {F}.max({axis}, keepdims=True) ; {F} * {F}.sum({axis}) ; {F}.cumsum({axis}) ; np.triu({F}) ; np.sign({F})
        {F}.astype({dtype}) ; np.nan_to_num({F}, posinf=8, neginf=-8) ; np.roll({F}, {small}, {axis}) ; {F}[{I}[0]]
        np.sort({F}, {axis}) ; {F} * settings.scale + settings.table ; sum({F} * key for key in terms) ; {F} % {P}
        {F} if {F} is {F} else -{F} ; {F} + (id({F}) == id({F})) ; {F} * (type({S}) is np.float64)
        np.outer({F}[0], {F}[1])
        {F} * (({P} {compare} {P}) is True) ; {F} * (type({P}) in (int, float)) ; {F} if {F} is not W else {F}.T
        {F} if {S} {compare} {P} else {F} + 1 ; {F} * hasattr({P}, 'shape') ; {F} * ('n' in str({S}))
        {F} * len(f'{{{P}!r}}')
        np.divide({F}, 2 + 0 * {F}, out=np.zeros((4, 4)), where={F} > 0) ; np.stack([row * 2 for row in {F}])
    """,
    "I": """
        {I} {op} {I} ; {I} {op} {int} ; {I} {op} {N} ; {I} // {I} ; {I} % {small} ; np.clip({I}, {int}, {int}) ; -{I}
        {I} * ({I} {compare} {int}) ; {I} * ({N} {compare} {I}) ; {I}.astype({narrow}) ; np.minimum({I}, {N})
        {I} @ {I}
        sum({I} * int(key) for key in terms) ; np.where({F} > 0, {I}, {N}) ; {I} & {I} ; {I} ** 2
        np.full((4, 4), {N}, {narrow})
    """,
    "P": """
        {P} {op} {P} ; {P} // {P} ; {P} % {P} ; {P} / 4 ; {P} ** 2 ; float({S}) ; {P} * {N} ; max({P}, {P}) ; -{P}
        {F}[0, 0].item() ; float({N}) ; divmod({P}, {P})[1] ; {P} + ({N} {compare} {P})
    """,
    "N": """
        {N} {op} {N} ; {N} {op} {int} ; {N} // {N} ; {N} % {N} ; {N} ** 3 ; -{N} ; abs({N}) ; int({I}[1, {index}])
        int({F}.argmax()) ; ({P} > 0) + ({P} > 1) ; {I}.max().item() ; {N} & {int} ; divmod({int}, {N})[0]
    """,
    "S": """
        {F}.sum() ; {F}.min() ; {F}[{index}, {N}] ; {S} {op} {S} ; {S} {op} {P} ; np.trace({F}) ; np.nanmax({F})
        {dtype}({P})
    """,
    "R": """
        np.{ufunc}({F}) ; np.{ufunc}({S}) ; math.{math}({P}) ; {F} / {F} ; {P} / {P} ; {N} / {N} ; {P} ** {P}
        {P} ** -1
        {F} ** {float} ; {F}[{F} > 0].mean() ; {F}.std({axis}) ; np.linalg.norm({F})
        scipy.special.softmax({F}, {axis})
        np.average({F}, weights={F}) ; math.pow({P}, {P}) ; math.log({P}, {P}) ; {I} / {I} ; np.log(a[a > 0]).max()
    """,
}
EFFECTS = """
    {F}[{index}] = {P} ; {F} += {F} ; {F}[{F} > 1] = 0 ; {I}[{index}, 0] = {N} ; {I}[0, {index}] = {P} ; {I}[1, 1] = {S}
    np.fill_diagonal({F}, {S}) ; {I} += {small} ; settings.calls += 1 ; history.append(len(history))
    began = time.time()
    note = f'{{{S}!s}} and {{{P}:.2f}}' ; assert {P} == {P}, str({F}) ; settings.last = {F}
    settings.calls += 1; a = a * (settings.calls < 500) ; history.append(1); b = b + (len(history) > 99) ; str({F})
"""
#: Ways to bind {new} to an expression or, where that fails, to another.
GUARDS = [
    "try:\n    {new} = {first}\nexcept {error}:\n    {new} = {second}",
    "try:\n    with np.errstate({state}):\n        {new} = {first}\nexcept FloatingPointError:\n    {new} = {second}",
    "with np.errstate({state}):\n    {new} = {first}",
    "with warnings.catch_warnings(action='error'):\n    try:\n        {new} = {first}\n"
    "    except RuntimeWarning:\n        warnings.simplefilter('ignore')\n        {new} = {second}",
    "with warnings.catch_warnings(record=True, action='always') as heard:\n    {new} = {first}\n"
    "if heard:\n    {new} = {second}",
    "({new},) = [{first} for _ in range(1)]",
]


def source_of(seed):
    choose, variables = random.Random(seed), copy.deepcopy(START)

    def filled(template):
        slots = CHOICES | variables
        text = re.sub(r"\{(\w+)\}", lambda slot: choose.choice(slots[slot[1]]), template)
        return text.replace("{{", "{").replace("}}", "}")

    def one_of(forms):
        return filled(choose.choice([form.strip() for form in re.split(r" ; |\n", forms) if form.strip()]))

    lines, made = [], []
    for number in range(choose.randint(2, 6)):
        if choose.random() < 0.15:
            lines.append(one_of(EFFECTS))
            continue
        kind, new = choose.choices([*EXPRESSIONS], [5, 3, 2, 2, 1, 3])[0], f"v{number}"
        form = choose.choice(GUARDS) if choose.random() < 0.3 else "{new} = {first}"
        first, second = one_of(EXPRESSIONS[kind]), choose.choice(START[kind] or ["a"])
        lines.append(
            form.format(new=new, first=first, second=second, **{x: filled(f"{{{x}}}") for x in ("error", "state")})
        )
        variables[kind].append(new)
        made.append(new)
    body = "\n".join([*lines, f"return [{', '.join(made)}]"])
    return PRELUDE + "".join(f"    {line}\n" for line in body.splitlines())


def with_sizes(source):
    """The same program for any side. Its int is the side, less an argument."""
    for old, new in {
        "16.0).reshape(4, 4)": "81.0).reshape(9, 9)",
        "terms):\n": "terms, less):\n    W = TABLE[: len(a), : a.shape[1]]\n",
        "history = []": "history, TABLE = [], W",
        "int(k[0, 0])": "len(a) - less",
        "settings.table": "settings.table[: len(a), : len(a)]",
        "(4, 4)": "a.shape",
    }.items():
        source = source.replace(old, new)
    return source


def arguments(rng, is_edgy, side=4):
    def floats(dtype):
        x = rng.integers(1 - 5 * bool(rng.integers(4)), 5, (side, side)) / 2
        if is_edgy and rng.random() < 0.3:
            x *= 2.0 ** (rng.choice([-0.9, -0.6, 0.6, 0.9]) * np.finfo(dtype).maxexp // 1)
        if is_edgy and rng.random() < 0.3:
            x[tuple(rng.integers(0, 2, 2) % side)] = rng.choice([np.inf, -np.inf, np.nan, -0.0])
        return x.astype(dtype, order=rng.choice(["C", "F"]))

    def number():
        edges = [0.0, -0.0, -0.5, -2.0, math.inf, -math.inf, math.nan, 2.0**600, 2.0**-600, 2.0**-80, 1024.0]
        return float(rng.choice(edges if is_edgy and rng.random() < 0.5 else [0.25, 0.5, 1, 2, 3]))

    a, b, h = floats(np.float64), floats(np.float64), floats(np.float32)
    u, k = rng.integers(1, 4, (side, side), np.uint8), rng.integers(1, 4, (side, side))
    if is_edgy:
        u[tuple(rng.integers(0, 2, 2) % side)] = rng.choice([0, 3, 128, 255])
        k[tuple(rng.integers(0, 2, 2) % side)] = rng.choice(
            [0, -1, -4, 4, 300, 2**31, 2**53 + 1, 2**62, -(2**63), 2**63 - 1]
        )
    terms = {2.0 if is_edgy and rng.random() < 0.03 else 2: None}
    return a, a if is_edgy and rng.random() < 0.15 else b, h, u, k, number(), number(), terms


def outcome(function, given):
    """The results and the arguments afterwards, or the exception."""
    given = copy.deepcopy(given)
    try:
        return [*function(*given), *given[:5]]
    except Exception as error:
        return error


def difference(ours, theirs):
    if isinstance(ours, Exception) or isinstance(theirs, Exception):
        return None if isinstance(ours, type(theirs)) else f"{ours!r} for {theirs!r}"
    pairs = enumerate(zip(ours, theirs, strict=True))
    return next((f"output {number} is {x!r} for {y!r}" for number, (x, y) in pairs if not agree(x, y)), None)


def agree(x, y):
    if type(x) is not type(y) or np.asarray(x).dtype != (dtype := np.asarray(y).dtype) or np.shape(x) != np.shape(y):
        return False
    if dtype.kind not in "fc":
        return np.array_equal(x, y)
    # A float64 may have been computed from a float32.
    peak = np.abs(y, where=np.isfinite(y), out=np.zeros(np.shape(y))).max()
    return np.allclose(x, y, 1e-5, max(1e-6 * peak, np.finfo(dtype).tiny), equal_nan=True)


def instance(source):
    namespace = {"__name__": "random_program"}
    exec(source, namespace)
    return namespace


def trial(seed, calls=8, sizes=False):
    """Counts of what became of one program's calls. It raises an AssertionError at a silent difference."""
    source, rng, tally = source_of(seed), np.random.default_rng(seed), Counter()
    source, dynamic = (with_sizes(source), dict.fromkeys([*"abhuk", "less"], True)) if sizes else (source, None)

    def draw(is_edgy, sides):
        if not sizes:
            return arguments(rng, is_edgy)
        return *arguments(rng, is_edgy, int(rng.choice(sides))), int(rng.integers(4))

    ours, theirs = instance(source), instance(source)
    with warnings.catch_warnings(action="ignore"):
        try:
            compiled = motune.compile(ours["program"], draw(False, [4]), threads=1, dynamic=dynamic)
        except motune.MotuneError:
            compiled, tally["programs refused"] = None, 1
        assert not any("motune" in type(x).__module__ for x in (*vars(ours["settings"]).values(), *ours["history"]))
        # The reference is a program that has been running for a long time.
        theirs["settings"].calls, theirs["history"][:] = 1000, [1] * 1000
        for number in range(calls if compiled else 0):
            given, before = draw(number > 1, [1, 2, 3, 5, 7, 9]), compiled.fallbacks
            result, expected = outcome(compiled, given), outcome(theirs["program"], given)
            if isinstance(result, motune.MotuneError) and not isinstance(result, type(expected)):
                tally["calls refused"] += 1
                continue
            fault = difference(result, expected)
            assert not fault, f"seed {seed}, call {number}: {fault}\n{source.removeprefix(PRELUDE)}{given}"
            way = "raised alike" if isinstance(expected, Exception) else "compiled"
            tally[f"calls {'that fell back' if compiled.fallbacks > before else way}"] += 1
    if sizes and compiled:
        tally["programs with named sizes" if compiled._dispatcher.general else "programs without"] = 1
    return tally


if __name__ == "__main__":
    total = Counter()
    gc.freeze()
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            total += trial(seed, sizes="--sizes" in sys.argv)
        except AssertionError as error:
            total["programs that differ"] += 1
            print(error, end="\n\n", flush=True)
    print(dict(total))
    sys.exit(bool(total["programs that differ"]))
