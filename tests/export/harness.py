"""What the tests of exports share."""

import os
import platform
import shutil
import subprocess

import numpy as np
import pytest

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="this CPU is not an x86-64")
WEIGHTS = np.random.default_rng(0).standard_normal((70, 130), np.float32)


def needs(tool):
    """Continuous integration installs every tool, so there a missing one fails the test."""
    return pytest.mark.skipif(not shutil.which(tool) and "CI" not in os.environ, reason=f"{tool} is not installed")


def step(x, state, rate):
    """It has a constant, a scalar, a mutated argument, a call to the C library and results of three kinds."""
    hidden = np.tanh(x @ WEIGHTS * rate)
    state -= hidden @ hidden.T
    return {"hidden": np.arctan(hidden) + WEIGHTS[3], "positive": hidden > 0, "norm": np.linalg.norm(state)}


def sample(rows=100, seed=1):
    random = np.random.default_rng(seed)
    return random.standard_normal((rows, 70), np.float32), random.standard_normal((rows, rows), np.float32), 0.125


def outputs_of(tuned, arguments):
    x, state, rate = arguments[0], arguments[1].copy(), arguments[2]
    return [*tuned(x, state, rate).values(), state]


def save_all(folder, arguments):
    for number, argument in enumerate(arguments):
        np.save(folder / f"in{number}.npy", argument)
    return [folder / f"in{number}.npy" for number in range(len(arguments))]


def run(*command, **options):
    """With an empty environment."""
    command = [shutil.which(command[0]), *command[1:]]
    return subprocess.run(command, env={}, capture_output=True, text=True, errors="replace", timeout=60, **options)


def assert_same_bytes(folder, expected):
    assert {path.name for path in folder.iterdir()} == {f"{number}.npy" for number in range(len(expected))}
    for number, array in enumerate(expected):
        np.testing.assert_array_equal(np.load(folder / f"{number}.npy"), array, strict=True)


def run_on_arm(executable, arguments, cpu="max"):
    """The outputs of an AArch64 export."""
    folder, emulator = executable.parent, ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu)
    result = run(*emulator, executable, *save_all(folder, arguments), "-o", folder / "arm")
    assert (result.returncode, result.stderr) == (0, "")
    return [np.load(folder / "arm" / f"{number}.npy") for number in range(len([*(folder / "arm").iterdir()]))]
