import pytest

from motune.backends.cpu import Target
from motune.export.preload import build
from tests.export.preload.harness import INT16, compile_program


@pytest.fixture(scope="session")
def library(private_kernel_cache):
    return build(Target.named(None), [INT16])


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    return compile_program(tmp_path_factory.mktemp("program") / "program")
