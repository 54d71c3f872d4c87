"""Random programs of views, writes, broadcasts and products, compiled, against NumPy on the same source."""

import random

import numpy as np
import pytest

import motune

N = 4
#: Every variable is an N by N array of small whole numbers, so that results are exact in any order of summation.
VIEWS = [
    "{x}.T",
    "{x}[::-1]",
    "{x}[:, ::-1]",
    "big[{i}:{i} + 4, 1::2]",
    "big[k : k + 4, {i}:{i} + 4]",
    "stack[{i} % 3]",
]
VIEWS += ["stack[k]", "stack.transpose(0, 2, 1)[-1]", "{x}[None].squeeze(0)", "np.einsum('ij->ji', {x})"]
VALUES = [
    "{x} + {y}",
    "{x} * {y}[{i}] % 7",
    "{x}[:, {i}, None] - {y}[k]",
    "{x} @ {y} % 7",
    "{x} @ {x}.T % 5",
    "{x}.copy()",
]
VALUES += ["np.zeros((4, 4))", "np.eye(4)", "{x}[ids]", "{x}[:, ids]", "np.triu({x})", "np.roll({x}, {i}, 1)"]
VALUES += [
    "np.einsum('ij,bjk->ik', {x}, stack) % 7",
    "np.where({x} > 0, {y}, {i})",
    "np.broadcast_to({x}[{i}], (4, 4)) + 1",
]
VALUES += ["{x}.T.reshape(2, 8).copy().reshape(4, 4)", "np.vstack([{x}[:{i}], {y}[{i}:]])", "{x}.cumsum(0) % 5"]
WRITES = [
    "{x}[...] = {y}",
    "{x} += {y}",
    "{x}[{i}] = -{y}[:, {j}]",
    "{x}[1:] = {y}[:-1]",
    "{x}[:, {i}:] -= {y}[{j}, {i}:]",
]
WRITES += [
    "{x}[{i}:, {j}:] -= 2 * {y}[{i}:] @ {z}[:, {j}:]; {x} %= 7",
    "{x} += {y} @ {y}.T; {x} %= 7",
    "{x}[{i}, {j}] = 3",
]
WRITES += ["np.matmul({y}, {z}, out={x}); {x} %= 7", "np.subtract({y}, {z}[{i}], out={x})", "{x}[::2, ::-2] *= -1"]
WRITES += ["{x}[ids] = {y} + 1", "{x}[ids, ids[::-1]] += 1", "{x}[k] += {y}[{i}]", "{x}[:, k : k + 2] = {y}[:2].T"]
WRITES += ["{x}[{y} > 1] = {i}", "{x}[{x} < 0] *= -1", "{x}.flat[::5] += 1", "np.fill_diagonal({x}, {y}.sum(0) % 5)"]


def random_source(seed):
    choose = random.Random(seed)
    names, lines = ["a", "b"], ["def program(a, b, big, stack, ids, k):"]
    for _ in range(choose.randint(6, 16)):
        forms = choose.choice([VIEWS, VALUES, WRITES, WRITES])
        x, y, z = choose.choices(names, k=3)
        line = choose.choice(forms).format(x=x, y=y, z=z, i=choose.randrange(N), j=choose.randrange(N))
        if forms is not WRITES:
            names.append(f"v{len(names)}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    return "\n    ".join([*lines, f"return {', '.join(choose.sample(names, min(len(names), 3)))}"])


def arguments(seed, order):
    rng = np.random.default_rng(seed)
    shapes = (N, N), (N, N), (2 * N, 2 * N), (3, N, N)
    arrays = (np.array(rng.integers(-3, 4, shape), np.float64, order=order) for shape in shapes)
    return *arrays, rng.integers(-N, N, N), rng.integers(0, 3)


@pytest.mark.parametrize("seed", range(40))
def test_a_compiled_random_program_matches_numpy(seed):
    source, namespace = random_source(seed), {"np": np}
    exec(source, namespace)
    program = namespace["program"]
    compiled = motune.compile(program, arguments(seed, "C"), threads=1)
    for data, order in ((seed + 1, "C"), (seed + 2, "F")):
        ours, theirs = arguments(data, order), arguments(data, order)
        for got, expected in zip((*compiled(*ours), *ours), (*program(*theirs), *theirs), strict=True):
            np.testing.assert_array_equal(got, expected, source, strict=True)
    assert compiled.fallbacks == 0
