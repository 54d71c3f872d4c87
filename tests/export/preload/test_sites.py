"""How the library tells sites apart, and what it records of them."""

import shutil

import numpy as np
import pytest

from motune.errors import ArgumentError
from motune.export.preload import Choice, Plan, Readings
from tests.export.preload.harness import (
    INT16,
    OPENBLAS,
    REFERENCE,
    cc,
    compile_program,
    execute,
    keys,
    lowering,
    needs_blas,
    traced,
)

pytestmark = needs_blas


def numbers(output):
    return np.array(output.split(), float)


def test_a_trace_describes_each_call_stack(library, program):
    output, trace = traced(library, program, "chain")
    assert output == execute([program, "chain"], {}).stdout
    first, second, third = trace.sites
    assert [site.calls for site in trace.sites] == [1, 1, 3]
    assert (first.reads, second.reads, third.reads) == (set(), {first.key}, set())
    assert (third.routine, third.dtype, third.shape, third.operations) == ("gemm", "f8", (96, 96, 96), 6 * 96**3)
    assert [place.split()[-1] for place in third.stack] == ["product", "chain", "main"]
    assert third.description.startswith("program.c:")
    assert third.seconds > 0
    assert [module.name for module in trace.modules] == ["program"]


def test_tiles_that_interleave_are_not_related(library, program):
    first, second, third = traced(library, program, "tiles", "160")[1].sites
    assert (second.reads, third.reads) == (set(), {first.key})


def test_keys_survive_a_move_another_size_and_another_blas(library, program, tmp_path):
    moved = shutil.copy(program, tmp_path / "renamed")
    expected = keys(traced(library, program, "chain", variables=OPENBLAS)[1])
    assert keys(traced(library, moved, "chain", "130", variables=REFERENCE)[1]) == expected


def test_an_interpreters_calls_go_by_the_nearest_class_of_shapes(library, tmp_path):
    """The whole program is in a library that has the name of R's."""
    interpreter, program = compile_program(tmp_path / "libR.so", "-shared", "-fPIC"), tmp_path / "R"
    cc(interpreter, "-o", program)
    trace = traced(library, program, "chain", "250")[1]
    assert [site.key[-6:] for site in trace.sites] == ["-4.4.4"]
    larger = traced(library, program, "chain", "260", plan=lowering(trace))[1]
    assert (keys(larger), larger.sites[0].taken_calls) == (keys(trace), 5)


def test_small_calls_are_only_counted(library, program):
    trace = traced(library, program, "chain", "8", variables=OPENBLAS)[1]
    assert (trace.is_loaded, trace.sites, trace.small_calls) == (True, (), 5)


def test_only_the_planned_site_is_lowered(library, program):
    exact, trace = traced(library, program, "chain")
    plan = Plan({trace.sites[0].key: Choice(), trace.sites[2].key: Choice(INT16)}, trace.modules)
    output, trace = traced(library, program, "chain", plan=plan)
    errors = abs(numbers(output) / numbers(exact) - 1)
    assert errors[0] == 0 < errors[1] < 1e-3
    assert [site.taken_calls for site in trace.sites] == [0, 0, 3]
    assert 1e-6 < trace.sites[2].readings.relative < 1e-3


def test_the_guard_fires_beyond_its_limits(library, program):
    exact, trace = traced(library, program, "chain")
    output, trace = traced(library, program, "chain", plan=lowering(trace, Readings(1e9, 1e9, 1e-9, 1, 1e9)))
    assert [site.fired_calls for site in trace.sites] == [1, 1, 3]
    np.testing.assert_allclose(numbers(output), numbers(exact), rtol=1e-12)


@pytest.mark.parametrize(("way", "calls"), [("threads", 80), ("openmp", 60), ("forks", 60)])
def test_threads_and_forks_share_a_site(library, program, way, calls):
    variables = OPENBLAS | {"OPENBLAS_NUM_THREADS": "2"}
    exact, trace = traced(library, program, way, variables=variables)
    output, trace = traced(library, program, way, plan=lowering(trace), variables=variables)
    assert [(site.calls, site.taken_calls) for site in trace.sites] == [(calls, calls)]
    assert len(set(output.split())) == 1
    np.testing.assert_allclose(numbers(output), numbers(exact), rtol=1e-3)


def test_children_of_a_shell_follow_the_plan(library, program):
    plan = lowering(traced(library, program, "chain")[1])
    trace = traced(library, "sh", "-c", '"$0" chain & "$0" chain; wait', program, plan=plan)[1]
    assert sorted(site.taken_calls for site in trace.sites) == [2, 2, 6]


def test_a_survey_tries_each_level_and_changes_no_result(library, program):
    output, trace = traced(library, program, "routines", "300", survey=True, variables=OPENBLAS)
    assert output == execute([program, "routines", "300"], OPENBLAS).stdout
    assert [site.routine for site in trace.sites[:8]] == [
        "gemm",
        "gemm",
        "syrk",
        "trsm",
        "potrf",
        "posv",
        "gesv",
        "getrf",
    ]
    for site in trace.sites[:8]:
        trial = site.survey.trials[INT16]
        assert min(site.survey.own_seconds, trial.seconds) > 0
        assert 1e-13 < trial.error < 1e-2, site.key


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_a_rebuilt_binary_runs_on_its_own_blas(library, tmp_path, build_id):
    program = compile_program(tmp_path / "solver", f"-Wl,--build-id={build_id}")
    plan = lowering(traced(library, program, "chain")[1])
    assert all(site.taken_calls for site in traced(library, program, "chain", plan=plan)[1].sites)
    compile_program(program, f"-Wl,--build-id={build_id}", "-O2")
    message = (
        f"motune: {program} has been rebuilt since it was tuned, so its calls go to its own BLAS at full precision; "
        "tune the command again.\n"
    )
    output, trace = traced(library, "sh", "-c", '"$0" chain; true', program, plan=plan, stderr=message)
    assert output == execute([program, "chain"], {}).stdout
    assert trace.rebuilt == ("solver",)


def test_a_damaged_key_is_refused(library):
    with pytest.raises(ArgumentError, match="not the key"), library.prepare(Plan({"dgemm-1": Choice()})):
        pass
