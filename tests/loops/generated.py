"""Random programs of nested loops, branches, jumps and in-place updates.

Their values are small whole numbers, so NumPy and motune must agree exactly, and take the same branches.
`python -m tests.loops.generated FIRST LAST` tries a range of seeds.
"""

import importlib.util
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

import motune
from motune.frontends.numpy import recorder
from motune.frontends.numpy.control import flow

N = 5


class _Writer:
    def __init__(self, seed):
        self.random, self.lines, self.counters = random.Random(seed), [], 0

    def pick(self, *options):
        choice = self.random.choice(options)
        return choice() if callable(choice) else choice

    def index(self, indices):
        inner = self.pick(*indices) if indices else "2"
        return self.pick(inner, inner, inner, f"n - 1 - {inner}", f"{inner} - 1", "0", "-1", f"({inner} + k) % n")

    def scalar(self, indices, depth=1):
        def other():
            return self.scalar(indices, depth - 1)

        i, j = (self.pick(*indices) if indices else "2" for _ in range(2))
        simple = ["s", "t", f"x[{self.index(indices)}]", f"a[{self.index(indices)}, {self.index(indices)}]", "y.sum()"]
        sliced = [f"(a[{i}, :{j}] @ x[:{j}])", f"x[{i}:].sum()", f"a[:{i}, {j}:].sum()", f"np.float64({i})"]
        nested = [
            lambda: f"({other()} {self.pick('+', '-', '*')} {other()})",
            lambda: f"{self.pick('min', 'max')}({other()}, {other()})",
            lambda: f"({other()} if {self.condition(indices, 0)} else {other()})",
            lambda: f"folded({other()})",
        ]
        return self.pick(*simple, *sliced, *nested * 2 * depth)

    def condition(self, indices, depth=1):
        i = self.pick(*indices) if indices else "k"
        return self.pick(
            *[lambda: f"{self.scalar(indices, 0)} % 7 {self.pick('<', '>', '==')} 3"] * 3,
            lambda: f"{i} {self.pick('<', '>', '==', '!=', '% 2 ==')} {self.pick('1', '2', *indices)}",
            *[lambda: f"{self.condition(indices, 0)} {self.pick('and', 'or')} {self.condition(indices, 0)}"] * depth,
        )

    def assignment(self, indices):
        value, i = f"{self.scalar(indices)} % 11", self.pick(*indices) if indices else "1"
        return self.pick(
            f"s = {value}",
            f"t += {value}",
            "s, t = t, s",
            "k = (k + 1) % 4",
            f"x[{self.index(indices)}] = {value}",
            f"a[{self.index(indices)}, {self.index(indices)}] -= {value}",
            f"a[{i}:, :{i}] += {value}",
            f"a[{i}] = (a[:, {i}] + y) % 11",
            f"x[:{i}] = x[n - {i}:]",
            f"y = (a @ y + {value}) % 11",
            "y, z = z, y + 1",
            "z = y",
            "x += y",
            f"box['sum'] = box['sum'] + {value}",
            f"seen[{i}] += 1",
        )

    def block(self, indent, indices, depth, in_loop):
        def line(text):
            self.lines.append("    " * indent + text)

        for _ in range(self.random.randint(1, 3)):
            kind = self.pick(*["set"] * 4, *["for", "for", "while", "if"] * (depth > 0), *["jump"] * 2 * in_loop)
            if kind == "set":
                line(self.assignment(indices))
            elif kind == "jump":
                line(f"if {self.condition(indices)}:")
                line("    " + self.pick("break", "break", "continue", "continue", "return s, x * 2, y + z, k"))
            elif kind == "if":
                line(f"if {self.condition(indices)}:")
                self.block(indent + 1, indices, depth - 1, in_loop)
            elif kind == "for":
                name, outer = f"i{len(indices)}", self.pick("2", *indices)
                bounds = self.pick("n", "1, n", outer, f"{outer} + 1, n", "n - 1, -1, -1", "0, n, 2", "k")
                line(f"for {name} in range({bounds}):")
                self.block(indent + 1, [*indices, name] if bounds != "k" else indices, depth - 1, True)
            else:
                self.counters += 1
                line(f"c{self.counters} = 0")
                line(f"while c{self.counters} < 4 and ({self.condition(indices, 0)} or t > 2):")
                line(f"    c{self.counters} += 1")
                self.block(indent + 1, indices, depth - 1, True)
            if kind in ("if", "for", "while") and self.random.random() < 0.25:
                line("else:")
                self.block(indent + 1, indices, depth - 1, in_loop)


def source(seed):
    writer = _Writer(seed)
    writer.lines.append("    for i0 in range(n):")
    writer.block(2, ["i0"], 2, True)
    writer.block(1, [], 2, False)
    return "\n".join(
        [
            "import numpy as np",
            "def folded(v):",
            "    if v > 5:",
            "        return v - 5",
            "    return -v",
            "def program(a, x):",
            "    n, k, s, t, y, z = len(x), 1, x[0], x[1], x * 2, np.ones(len(x))",
            "    box, seen = {'sum': x[2]}, np.zeros(len(x))",
            *writer.lines,
            "    return t + s + box['sum'], x + seen, y - z, k",
            "",
        ]
    )


def keeping_every_loop():
    """Short loops are otherwise unrolled."""
    return mock.patch.multiple(flow, LONG_OPS=0, LONG_ITERATIONS=0), mock.patch.object(recorder, "LONG_GRAPH", 1)


def check(seed, folder, sizes=(N, N, N, N)):
    """Compares a program with NumPy on one call for each size, and says how it was compiled."""
    path = Path(folder) / f"program_{seed}.py"
    path.write_text(source(seed))
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location(path.stem, path))
    spec.loader.exec_module(module)
    rng = np.random.default_rng(seed)
    calls = [tuple(rng.integers(0, 9, shape).astype(float) for shape in ((n, n), n)) for n in sizes]
    loops, graphs = keeping_every_loop()
    with loops, graphs, warnings.catch_warnings(action="ignore"):
        compiled = motune.compile(module.program, tuple(map(np.copy, calls[0])), threads=1)
        assert str(motune.parse(text := str(compiled.graph))) == text
        for call in calls:
            ours, theirs = ([*map(np.copy, call)] for _ in range(2))
            for x, y in zip((*compiled(*ours), *ours), (*module.program(*theirs), *theirs), strict=True):
                np.testing.assert_array_equal(x, y, strict=True, err_msg=source(seed))
    return "fell back" if compiled.fallbacks else "native"


if __name__ == "__main__":
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(*map(int, sys.argv[1:3])):
            try:
                outcome = check(seed, folder, *[(N, N + 2, N + 1, 3)] * ("--sizes" in sys.argv))
            except Exception as error:
                outcome = f"{type(error).__name__}: {str(error).strip()[:300]}"
            outcomes[outcome[:20]] += 1
            if outcome != "native":
                print(seed, outcome, flush=True)
    print(outcomes)
