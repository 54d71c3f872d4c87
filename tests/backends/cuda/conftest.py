import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

from motune.backends.cuda import target
from motune.backends.cuda.kernels import ptx
from motune.errors import TargetError
from tests.backends.cuda.double import Double

ARCHITECTURES = "sm_80", "sm_90"


@pytest.fixture(scope="session")
def assemble(tmp_path_factory):
    """Has ptxas assemble the kernels that it has not seen, all in one module."""
    (package,) = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations
    folder, seen = tmp_path_factory.mktemp("ptx"), set()

    def run(kernels):
        if texts := [ptx(kernel) for kernel in kernels if kernel not in seen]:
            head = texts[0].partition(".visible .entry")[0]
            bodies = (
                text.partition(".visible .entry")[2].replace("kernel", f"kernel{n}") for n, text in enumerate(texts)
            )
            (folder / "all.ptx").write_text(head + "".join(f".visible .entry{body}" for body in bodies))
            for architecture in ARCHITECTURES:
                subprocess.run(
                    [Path(package, "bin/ptxas"), "-O1", "-arch", architecture, "all.ptx"], cwd=folder, check=True
                )
        seen.update(kernels)

    return run


@pytest.fixture
def double(monkeypatch, assemble):
    """Every kernel that a test launches on it must also assemble."""
    made = Double()
    monkeypatch.setattr(target, "open_device", lambda: made)
    yield made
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
