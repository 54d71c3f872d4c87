"""Building, caching and exporting the library."""

import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from motune.backends.cpu import Target
from motune.export.preload import Choice, Readings, build, export_library, store
from tests.export.harness import needs, on_x86
from tests.export.preload.harness import INT16, REFERENCE, execute, lowering, needs_blas, traced

pytestmark = needs_blas


@pytest.fixture(scope="module")
def exported(library, program, tmp_path_factory):
    plan = lowering(traced(library, program, "chain")[1], Readings(1e9, 1e9, 1e-9, 1, 1e9))
    plan = replace(plan, choices={**plan.choices, [*plan.choices][-1]: Choice(INT16)})
    return export_library(tmp_path_factory.mktemp("export") / "libtuned.so", Target.named(None), plan), plan


def test_a_second_build_comes_from_the_cache(library):
    inode = library.path.stat().st_ino
    assert build(Target.named(None), [INT16]).path.stat().st_ino == inode


def test_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(store, "MAX_BYTES", 250)
    paths = [store.cached_file("{}", number, lambda: bytes(100)) for number in range(6)]
    assert paths[-1].exists()
    assert sum(path.exists() for path in paths) == 3


def test_paths_that_ld_preload_cannot_hold(library, program, tmp_path, monkeypatch):
    (folder := tmp_path / "a b:c").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    moved = replace(library, path=Path(shutil.copy(library.path, folder)))
    assert len(traced(moved, program, "chain")[1].sites) == 3


def test_the_users_own_preloads_stay(library):
    with library.prepare(environment={"LD_PRELOAD": "libm.so.6", "MOTUNE_FORCE": "own"}) as run:
        assert run.environment["LD_PRELOAD"] == f"{library.path} libm.so.6"
        assert "MOTUNE_FORCE" not in run.environment
        assert not run.trace().is_loaded


def test_an_export_has_its_plan_built_in(library, program, exported):
    path, plan = exported
    output = traced(library, program, "chain", plan=plan)[0]
    assert execute([program, "chain"], {"LD_PRELOAD": str(path)}).stderr == ""
    result = execute([program, "chain"], {"LD_PRELOAD": str(path), "MOTUNE_SUMMARY": "1"})
    assert result.stdout == output != execute([program, "chain"], {}).stdout
    assert result.stderr == "motune: 5 calls were lowered, the guard fired in 2, and 0 came from unknown sites.\n"


def test_an_export_needs_only_the_c_library_and_shows_only_the_blas(exported):
    needed = re.findall(r"NEEDED +(\w+)", execute(["objdump", "-p", exported[0]], {}).stdout)
    assert set(needed) <= {"libc", "libm", "libdl", "libpthread", "ld"}
    symbols = execute(["nm", "--dynamic", "--defined-only", "--just-symbols", exported[0]], {}).stdout.split()
    assert all(re.fullmatch(r"(scipy_)?(cblas_)?[sdcz][a-z]{4,5}_?(64_)?", symbol) for symbol in symbols)


@on_x86
@needs("qemu-x86_64")
def test_a_cpu_that_lacks_the_instructions_uses_its_own_blas(program, exported):
    emulator = "qemu-x86_64", "-cpu", "Nehalem", "-E", f"LD_PRELOAD={exported[0]}"
    result = execute([*emulator, program, "chain", "64"], REFERENCE)
    assert result.stdout == execute([program, "chain", "64"], REFERENCE).stdout
    assert result.stderr.count("this CPU lacks instructions") == 1
