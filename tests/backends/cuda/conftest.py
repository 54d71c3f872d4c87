import os
import shutil
import site
import subprocess
from pathlib import Path

import pytest

from motune.backends.cuda import target
from motune.backends.cuda.kernels import ptx
from motune.errors import TargetError
from tests.backends.cuda.double import Double

ARCHITECTURES = "sm_80", "sm_90"
ENTRY = ".visible .entry"


@pytest.fixture(scope="session")
def assemble(tmp_path_factory):
    """Has ptxas, from one of NVIDIA's wheels or from a toolkit, assemble the kernels that it has not seen."""
    wheels = (str(x) for packages in site.getsitepackages() for x in Path(packages).glob("nvidia/*/bin"))
    ptxas = shutil.which("ptxas", path=os.pathsep.join([*wheels, *os.get_exec_path()]))
    assert ptxas, "there is no ptxas; install motune's dev extra, or put the CUDA toolkit on PATH"
    folder, seen = tmp_path_factory.mktemp("ptx"), set()

    def run(kernels):
        if texts := [ptx(*kernel) for kernel in kernels if kernel not in seen]:
            bodies = (text.partition(ENTRY)[2].replace("kernel", f"kernel{n}") for n, text in enumerate(texts))
            (folder / "all.ptx").write_text(ENTRY.join([texts[0].partition(ENTRY)[0], *bodies]))
            for architecture in ARCHITECTURES:
                subprocess.run([ptxas, "-O1", "-arch", architecture, "all.ptx"], cwd=folder, check=True)
        seen.update(kernels)

    return run


@pytest.fixture
def double(monkeypatch, assemble):
    """Every kernel that a test launches on it must also assemble."""
    made = Double()
    monkeypatch.setattr(target, "open_device", lambda: made)
    yield made
    assert not made.released_early
    assemble(made.kernels)


@pytest.fixture(params=["double", "real"])
def gpu(request):
    if request.param == "double":
        return request.getfixturevalue("double")
    try:
        return target.open_device()
    except TargetError as error:
        if "REQUIRE_GPU" in os.environ:
            raise
        pytest.skip(str(error))
