"""Our declarations of NVIDIA's libraries, against those that NVIDIA generates from its headers for nvmath-python."""

import importlib.util
import os
import re
from pathlib import Path

import pytest

from motune.backends.cuda import libraries

#: It is part of the dev extra. A machine with a GPU may lack it, and tests the libraries themselves.
NVMATH = importlib.util.find_spec("nvmath")
pytestmark = pytest.mark.skipif(not NVMATH and "CI" not in os.environ, reason="nvmath-python is not installed")


@pytest.fixture(scope="module")
def declarations():
    package = Path(NVMATH.origin).parent
    bindings = (f"bindings/cy{name}.pxd" for name in ("cublas", "cublasLt", "cusolver", "cusolverDn"))
    return "\n".join((package / name).read_text() for name in (*bindings, "_utils.py"))


def test_constants(declarations):
    theirs = dict(re.findall(r'^ +(CU\w+)(?: "\w+")? = (\d+)$', declarations, re.MULTILINE))
    ours = {name: str(value) for name, value in vars(libraries).items() if name.startswith("CU")}
    assert len(ours) > 25
    assert ours == {name: theirs[name] for name in ours}


@pytest.mark.parametrize("library", libraries.PROTOTYPES)
def test_prototypes(declarations, library):
    enums = {*re.findall(r"ctypedef enum (\w+)", declarations), "int", "cudaDataType", "cudaDataType_t"}

    def letter(parameter):
        type = parameter.split()[-2]
        if re.search(r"[*[]", parameter) or re.search(r"(Handle|Desc|Layout|Preference|Stream)_t$", type):
            return "p"
        return "i" if type in enums else dict.fromkeys(["size_t", "int64_t", "uint64_t"], "l")[type]

    for pattern, letters in libraries.PROTOTYPES[library].items():
        for name in {pattern.replace("?", kind).removesuffix("_v2") for kind in "SD"}:
            (parameters,) = re.findall(rf"^cdef \w+Status_t {name}\((.*?)\)", declarations, re.MULTILINE)
            assert "".join(map(letter, parameters.split(", "))) == letters, name
