"""What the tests of the interposer share."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

from motune.export.preload import Choice, Plan
from motune.levels import LEVELS

HERE = Path(__file__).parent
INT16 = LEVELS["int16"]
LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
REFERENCE = {"LD_LIBRARY_PATH": f"{LIBRARIES}/blas:{LIBRARIES}/lapack"}
OPENBLAS = {"LD_LIBRARY_PATH": f"{LIBRARIES}/openblas-pthread"}

_FILES = "blas/xblat3d", "lapack/liblapack.so", "libopenblas.so", "libopenblas64.so.0"
needs_blas = pytest.mark.skipif(
    not all((LIBRARIES / name).exists() for name in _FILES) and "CI" not in os.environ,
    reason="the BLAS packages that .ci/run lists are not installed",
)


def cc(*arguments):
    subprocess.run(["cc", "-Wall", "-Werror", *arguments], check=True)


def compile_program(path, *options, libraries=("-llapack", "-lblas")):
    cc("-g", "-O1", "-fopenmp", *options, HERE / "program.c", "-o", path, *libraries, "-lm")
    return path


def execute(command, variables, **options):
    environment = {"OPENBLAS_NUM_THREADS": "1", "PATH": os.defpath, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, **options)


def traced(library, *command, plan=None, survey=False, variables=None, stderr="", **options):
    """The standard output and the trace of a command that must succeed."""
    with library.prepare(plan, survey=survey, environment={}) as run:
        result = execute(command, run.environment | (variables or {}), **options)
        assert (result.returncode, result.stderr) == (0, stderr)
        return result.stdout, run.trace()


def lowering(trace, limits=None):
    return Plan({site.key: Choice(INT16, limits) for site in trace.sites}, trace.modules)


def keys(trace):
    return [site.key for site in trace.sites]
