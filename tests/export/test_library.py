"""Libraries, objects and LLVM IR, called from C; and what can go wrong in writing any export."""

import ctypes
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding

import motune
from motune.ir.graph import Builder
from motune.ir.ops.core import Elementwise
from motune.ir.types import TensorType
from tests.export.harness import needs, outputs_of, run, sample, step

pytestmark = needs("cc")
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


@pytest.fixture(scope="module")
def tuned():
    return motune.compile(step, sample(), {1: "bf16", 2: "int8"})


def compile_llvm(path):
    machine = binding.Target.from_default_triple().create_target_machine(reloc="pic", codemodel="small")
    path.with_suffix(".o").write_bytes(machine.emit_object(binding.parse_assembly(path.read_text())))
    return path.with_suffix(".o")


@pytest.mark.parametrize(("kind", "name"), [("lib", "libsolver.so"), ("obj", "solver.o"), ("llvm", "solver.ll")])
def test_a_c_program_calls_it(tuned, tmp_path, kind, name):
    path = tuned.export(tmp_path / name, kind)
    assert sorted(tmp_path.iterdir()) == sorted([path, path.with_suffix(".h")])
    code, header = compile_llvm(path) if kind == "llvm" else path, f'-DHEADER="{path.with_suffix(".h")}"'
    source, caller = Path(__file__).with_name("caller.c"), tmp_path / "caller"
    subprocess.run(["cc", "-std=c99", *STRICT, header, source, code, "-o", caller, "-pthread", "-lm"], check=True)

    given = b"".join(np.asarray(argument).tobytes() for argument in sample())
    received = subprocess.run([caller], input=given, env={}, capture_output=True, check=True, timeout=60).stdout
    assert received == 2 * b"".join(output.tobytes() for output in outputs_of(tuned, sample()))


@needs("nm")
def test_an_object_needs_no_compiler_and_shows_only_its_interface(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    path = tuned.export(tmp_path / "2 fast-solver.o", "obj")
    symbols = re.findall(r"(\w+)$", run("nm", "--extern-only", "--defined-only", path).stdout, re.MULTILINE)
    names = ["context_create", "context_destroy", "fallbacks", "misses", "run", "status_message"]
    assert symbols == [f"program_2_fast_solver_{name}" for name in names]
    assert tuned.export(tmp_path / "2 fast-solver.o", "obj").read_bytes() == path.read_bytes()


def test_an_object_for_arm_is_an_aarch64_elf_file(tuned, tmp_path):
    content = tuned.export(tmp_path / "solver.o", "obj", target="neoverse-v1").read_bytes()
    assert (content[:4], content[18]) == (b"\x7fELF", 183)


def test_users_text_stays_text(tmp_path):
    hostile = '*/ #error "%s%n" /* ??/\n<script>\\ é'
    builder = Builder("hostile")
    x, y = (builder.input(name, TensorType(np.dtype("f4"), (2,))) for name in (hostile, "int"))
    graph = replace(builder.finish([builder.add(Elementwise("add"), x, y)]), name=hostile)
    tuned = motune.compile(graph, tuple(np.ones((2, 2), "f4")))

    assert run(tuned.export(tmp_path / "-a b;$(c)"), "--help").stdout.count(hostile) == 2
    header = tuned.export(tmp_path / "hostile.ll", "llvm").with_suffix(".h")
    subprocess.run(["cc", "-std=c99", *STRICT, "-fsyntax-only", header], check=True)
    assert "const float *in1_int" in header.read_text()


@pytest.mark.parametrize(("compiler", "message"), [("no-such-cc", "needs a C compiler"), ("false", "could not link")])
def test_a_failed_link_leaves_the_earlier_file(tuned, tmp_path, monkeypatch, compiler, message):
    (path := tmp_path / "solver").write_text("earlier")
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(motune.MotuneError, match=rf"{message}.*\$CC"):
        tuned.export(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_wrong_kind_or_place_is_named(tuned, tmp_path):
    for path, kind, message in [
        (tmp_path / "x", "dll", "no kind of export 'dll'"),
        (tmp_path, "exe", "is a folder"),
        (tmp_path / "absent/x", "obj", "cannot write .*absent/x: No such file"),
    ]:
        with pytest.raises(motune.MotuneError, match=message):
            tuned.export(path, kind)


def test_calls_that_only_numpy_can_make_are_named(tmp_path):
    tuned = motune.compile(lambda a: np.linalg.svd(np.linalg.qr(a)[1] @ a)[1], (np.eye(3),))
    with pytest.raises(motune.MotuneError, match=r"numpy.linalg.qr \(.*test_library.py:\d+\), numpy.linalg.svd"):
        tuned.export(tmp_path / "solver")
    assert not any(tmp_path.iterdir())


def test_a_header_replaces_only_an_earlier_export_s(tuned, tmp_path):
    tuned.export(tmp_path / "solver.o", "obj")
    tuned.export(tmp_path / "solver.o", "obj")
    (tmp_path / "mine.h").write_text("/* Declares what motune compiled. */")
    with pytest.raises(motune.MotuneError, match=r"mine\.h, which motune did not write"):
        tuned.export(tmp_path / "mine.o", "obj")
    tuned.export(tmp_path / "mine")
    assert {path.name for path in tmp_path.iterdir()} == {"solver.o", "solver.h", "mine.h", "mine"}
    assert (tmp_path / "mine.h").read_text() == "/* Declares what motune compiled. */"


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_the_default_threads_obey_a_containers_quota(files, is_limited, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("motune.backends.cpu.standalone.CGROUPS", tmp_path)
    library = ctypes.CDLL(motune.compile(lambda x: x @ x, (np.eye(4),)).export(tmp_path / "libf.so", "lib"))
    context = ctypes.POINTER(ctypes.c_int64)()
    assert library.f_context_create(ctypes.byref(context), 0) == 0
    # A context's first word is its number of threads.
    assert context[0] == (1 if is_limited else len(os.sched_getaffinity(0)))
    library.f_context_destroy(context)
