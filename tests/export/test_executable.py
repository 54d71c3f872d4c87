"""Exported executables, run as a user runs them."""

import io
import random
import re
import resource
import signal

import numpy as np
import pytest
from numpy.lib import format as npy

import motune
from motune.ir.types import DTYPES
from tests.export.harness import assert_same_bytes, needs, on_x86, outputs_of, run, sample, save_all, step

pytestmark = needs("cc")


@pytest.fixture(scope="module")
def tuned():
    tuned = motune.compile(step, sample(), {1: "int8", 2: "int16"})
    tuned(*sample(rows=9))
    return tuned


@pytest.fixture(scope="module")
def solver(tuned, tmp_path_factory):
    return tuned.export(tmp_path_factory.mktemp("solver") / "solver")


def refusal(result):
    assert result.returncode in (1, 2), result
    assert not result.stdout
    return result.stderr


@pytest.mark.parametrize("rows", [100, 9])
@pytest.mark.parametrize("options", [[], ["--threads", "1"], ["--threads=3", "--repeat", "2"]])
def test_it_gives_the_bytes_of_the_jit(tuned, solver, tmp_path, rows, options):
    arguments = sample(rows, seed=2)
    result = run(solver, *save_all(tmp_path, arguments), "-o", tmp_path / "new/out", *options)
    assert (result.returncode, result.stderr) == (0, "")
    assert bool(re.match(r"[\d.]+ ms per call", result.stdout)) == ("--repeat" in options)
    assert_same_bytes(tmp_path / "new/out", outputs_of(tuned, arguments))


@needs("readelf")
def test_it_links_only_to_the_c_library(solver):
    libraries = re.findall(r"NEEDED.*\[(.*)\.so", run("readelf", "--dynamic", solver).stdout)
    assert {"libc"} <= set(libraries) <= {"libc", "libm", "libpthread"}
    assert list(solver.parent.iterdir()) == [solver]


def test_help_lists_inputs_and_outputs(solver):
    text = run(solver, "--help").stdout
    for line in ("x: float32 (100, 70)", "x: float32 (9, 70)", "rate: float64 ()", "3.npy  state: float32 (100, 100)"):
        assert line in text


def test_it_reads_every_npy_that_numpy_writes(tmp_path):
    arrays = [np.arange(24).reshape(2, 3, 4).astype(dtype) for dtype in DTYPES.values()]
    arrays += [np.zeros((0, 3)), np.array(2.5), np.arange(5.0)]
    echo = motune.compile(lambda *arrays: [x.copy() for x in arrays], tuple(arrays)).export(tmp_path / "echo")
    paths = [tmp_path / f"{number}.npy" for number in range(len(arrays))]
    for version, order, byte_order in [((1, 0), "C", "<"), ((2, 0), "F", "<"), ((3, 0), "C", ">"), ((1, 0), "F", ">")]:
        for path, array in zip(paths, arrays, strict=True):
            with path.open("wb") as file:
                npy.write_array(file, array.astype(array.dtype.newbyteorder(byte_order), order), version)
        assert run(echo, *paths, "-o", tmp_path / "out").returncode == 0
        assert_same_bytes(tmp_path / "out", arrays)


def saved(save, *arrays):
    save(file := io.BytesIO(), *arrays)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(np.save, np.ones((100, 70))), "holds float64 (100, 70), and the program takes x: float32 (100, 70)"),
        (saved(np.save, np.ones((70, 100), "f4")), "holds float32 (70, 100)\nsolver: axis 1 of x must be 70"),
        (saved(np.save, sample()[0])[:-1], "it is truncated"),
        (saved(np.save, sample()[0])[:40], "it is truncated"),
        (saved(np.save, np.array([{}])), "records, text or objects"),
        (saved(np.save, np.zeros(2, "f4,f4")), "records, text or objects"),
        (saved(np.savez, sample()[0]), "an .npz archive"),
        (b"1.0,2.0\n", "not an .npy file"),
        (b"", "not an .npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named(solver, tmp_path, content, message):
    paths = save_all(tmp_path, sample())
    paths[0].write_bytes(content)
    error = refusal(run(solver, *paths, "-o", tmp_path / "out"))
    assert str(paths[0]) in error
    assert message in error
    assert not (tmp_path / "out").exists()


def test_a_wrong_command_is_explained(solver, tmp_path):
    paths = save_all(tmp_path, sample())
    for arguments, message in [
        (paths[:2], "expected 3 .npy files, and got 2"),
        (paths, "with -o"),
        ([*paths, "--threads", "0"], "--threads takes a number from 1"),
        ([*paths, "--fast"], "see --help"),
        ([*paths, "-o", paths[0]], "is a file"),
        ([tmp_path / "absent.npy", *paths[1:], "-o", tmp_path], "absent.npy: No such file"),
    ]:
        assert message in refusal(run(solver, *arguments))


def test_a_failed_write_leaves_the_earlier_output_whole(tuned, solver, tmp_path):
    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    run(solver, *save_all(tmp_path, sample()), "-o", tmp_path / "out")
    failed = run(solver, *save_all(tmp_path, sample(seed=2)), "-o", tmp_path / "out", preexec_fn=fill_disk)
    assert "cannot write" in refusal(failed)
    assert_same_bytes(tmp_path / "out", outputs_of(tuned, sample()))


def test_a_failed_check_is_named(tmp_path):
    def whiten(covariance, x):
        return np.linalg.solve(np.linalg.cholesky(covariance), x if x.sum() > 0 else x[:, :1])

    covariance, x = np.eye(70) + 0.5, np.ones((70, 3))
    tuned = motune.compile(whiten, (covariance, x))
    solver, line = tuned.export(tmp_path / "whiten"), f"test_executable.py:{whiten.__code__.co_firstlineno + 1}"
    assert run(solver, *save_all(tmp_path, (covariance, x)), "-o", tmp_path / "out").returncode == 0
    assert_same_bytes(tmp_path / "out", [tuned(covariance, x)])
    for arguments, cause in [((-covariance, x), "positive definite"), ((covariance, -x), "this condition is false")]:
        error = refusal(run(solver, *save_all(tmp_path, arguments), "-o", tmp_path / "none"))
        assert line in error
        assert cause in error
        assert not any((tmp_path / "none").iterdir())


def test_fuzzed_headers_give_only_clean_errors(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -Wall -Werror -fsanitize=address,undefined -fno-sanitize-recover=all")
    array = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    double = motune.compile(lambda x: 2 * x, (array,), threads=1).export(tmp_path / "double")
    pieces = [b"(", b")", b",", b"'", b"\0", b"\xff", b"-1", b"9" * 30, b"1," * 70, b"'shape':", b"True", b"{", b""]
    chance, valid, statuses = random.Random(0), saved(np.save, array), set()
    for _ in range(300):
        content = bytearray(valid)
        for _ in range(chance.randint(1, 2)):
            start = chance.randrange(80)
            content[start : start + chance.choice([0, 1, 1, 3, 200])] = chance.choice([*pieces, chance.randbytes(1)])
        if chance.random() < 0.8:
            content[8:10] = max(0, len(content) - 10 - array.nbytes).to_bytes(2, "little")
        (tmp_path / "x.npy").write_bytes(content)
        result = run("env", "ASAN_OPTIONS=detect_leaks=0", double, tmp_path / "x.npy", "-o", tmp_path / "out")
        statuses.add(result.returncode)
        assert all(line.startswith("double: ") for line in result.stderr.splitlines()), (content, result.stderr)
    assert statuses == {0, 1}


@on_x86
@needs("qemu-x86_64")
@pytest.mark.parametrize(("target", "cpu"), [("haswell", "Haswell"), ("x86-64", "qemu64")])
def test_a_weaker_target_runs_on_that_cpu(tuned, tmp_path, target, cpu):
    solver = tuned.export(tmp_path / "solver", target=target)
    result = run("qemu-x86_64", "-cpu", cpu, solver, *save_all(tmp_path, sample()), "-o", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    native = motune.compile(step, sample(), {1: "int8", 2: "int16"}, target=target)
    assert_same_bytes(tmp_path / "out", outputs_of(native, sample()))


@on_x86
@needs("qemu-x86_64")
@pytest.mark.parametrize(
    ("target", "cpu", "missing"),
    [
        ("znver5", "Haswell", "avx512f avx512bw avx512cd avx512dq avx512vl avx512vnni avx512bf16"),
        ("alderlake", "Haswell", "avxvnni"),
        ("haswell", "Nehalem", "avx avx2 bmi bmi2 f16c fma lzcnt movbe"),
    ],
)
def test_a_cpu_that_lacks_instructions_is_told_which(tuned, tmp_path, target, cpu, missing):
    solver = tuned.export(tmp_path / "solver", target=target)
    error = refusal(run("qemu-x86_64", "-cpu", cpu, solver, *save_all(tmp_path, sample()), "-o", tmp_path / "out"))
    assert f"this CPU lacks {missing}; export it again" in error
