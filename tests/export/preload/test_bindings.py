"""How the library finds the program's own BLAS, and passes calls on to it."""

import sys

import numpy as np
import pytest

from tests.export.preload.harness import (
    HERE,
    OPENBLAS,
    REFERENCE,
    cc,
    compile_program,
    execute,
    needs_blas,
    traced,
)

pytestmark = needs_blas

CALLER = """
void dgemm_();
int call(int n) {
    static double one = 1, x[100 * 100];
    dgemm_("N", "N", &n, &n, &n, &one, x, &n, x, &n, &one, x, &n, 11L, 22L);
    return 0;
}
"""
LOADER = """
import ctypes, sys
for n in 2, 100, 2:
    for path in sys.argv[1:]:
        ctypes.CDLL(path).call(n)
"""


@pytest.mark.parametrize("blas", ["reference", "openblas", "64-bit"])
def test_every_routine_gives_what_the_programs_own_does(library, program, tmp_path, blas):
    """The reference LAPACK and CBLAS call the BLAS, and those calls are no sites."""
    variables = REFERENCE if blas == "reference" else OPENBLAS
    if blas == "64-bit":
        program = compile_program(tmp_path / "wide", "-DINTEGER=long", libraries=["-l:libopenblas64.so.0"])
    exact = execute([program, "routines"], variables).stdout
    passed_on, trace = traced(library, program, "routines", variables=variables)
    assert passed_on == exact
    assert [(site.calls, site.shape) for site in trace.sites] == [(1, (96, 96, 96))] * 10
    output, trace = traced(library, program, "routines", variables=variables | {"MOTUNE_FORCE": "own"})
    np.testing.assert_allclose(np.array(output.split(), float), np.array(exact.split(), float), rtol=1e-10)
    assert all(site.taken_calls for site in trace.sites[:8])


def private_blas(folder, name, *options):
    """A library that depends on a BLAS of its own."""
    blas, caller = folder / f"lib{name}.so", folder / f"{name}.so"
    (source := folder / "caller.c").write_text(CALLER)
    cc("-shared", "-fPIC", f'-DNAME="{name}"', *options, HERE / "fake_blas.c", "-o", blas)
    cc("-shared", "-fPIC", source, blas, "-o", caller)
    return caller


def test_each_caller_keeps_its_private_blas_and_its_hidden_lengths(library, tmp_path):
    callers = [private_blas(tmp_path, name) for name in ("first", "second")]
    output, trace = traced(library, sys.executable, "-c", LOADER, *callers)
    assert output.splitlines() == [f"{name} {n} 11 22" for n in (2, 100, 2) for name in ("first", "second")]
    assert (len(trace.sites), trace.small_calls) == (2, 4)


def test_an_unknown_width_is_not_guessed(library, tmp_path):
    with library.prepare(environment={}) as run:
        command = sys.executable, "-c", LOADER, private_blas(tmp_path, "partial", "-DNO_DOT")
        result = execute(command, run.environment | {"MOTUNE_FORCE": "own"})
        assert run.trace().has_unknown_blas
    assert result.stdout.count("partial") == 3
    assert result.stderr.count("32 or 64 bits") == 1
