"""Netlib's level-3 test programs, with our kernels taking every valid call."""

import pytest

from tests.export.preload.harness import LIBRARIES, REFERENCE, needs_blas, traced

pytestmark = needs_blas


@pytest.mark.parametrize("letter", "sdcz")
@pytest.mark.parametrize(
    ("tester", "data", "prefix"), [("xblat3{}", "{}blat3.in", ""), ("x{}cblat3", "{}in3", "cblas_")]
)
def test_passes_with_the_kernels_forced_on(library, tmp_path, tester, data, prefix, letter):
    tester, data = (LIBRARIES / "blas" / name.format(letter) for name in (tester, data))
    variables = REFERENCE | {"MOTUNE_FORCE": "own"}
    report, trace = traced(library, tester, variables=variables, input=data.read_text(), cwd=tmp_path)
    report = " ".join((report + "".join(path.read_text() for path in tmp_path.glob("*.out"))).upper().split())
    assert not any(word in report for word in ("FAIL", "FATAL", "SUSPECT", "***"))
    for routine in ("gemm", "syrk", "trsm") if letter in "sd" else ("gemm",):
        name = f"{prefix}{letter}{routine}".upper()
        assert f"{name} PASSED THE TESTS OF ERROR-EXITS" in report
        assert f"{name} PASSED THE {'ROW-MAJOR ' if prefix else ''}COMPUTATIONAL TESTS" in report
        assert sum(site.taken_calls for site in trace.sites if site.routine == routine) > 1000
    assert all(site.taken_calls == site.calls for site in trace.sites)
