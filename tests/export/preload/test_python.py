"""Python programs, on the BLAS libraries that NumPy's and SciPy's wheels bring."""

import sys

import numpy as np
import pytest

from motune.system import available_threads
from tests.export.harness import needs
from tests.export.preload.harness import LIBRARIES, lowering, needs_blas, traced

pytestmark = needs("cc")

WHEELS = """
import numpy as np, scipy.linalg
a = np.random.default_rng(0).standard_normal((200, 200))
def dot(x, y):
    return x @ y
def größe():
    return dot(a, a), dot(a, a)
results = *größe(), a @ a.T, scipy.linalg.blas.dgemm(1, a, a), np.linalg.solve(a + 200 * np.eye(200), a)
print(*(np.abs(x).sum() for x in results))
"""
#: It needs no package, so any CPython can run it. Calls of each kind are repeated until CPython specialises them.
SPECIALISED = f"""
import concurrent.futures, ctypes
ctypes.CDLL("{LIBRARIES}/libopenblas.so.0", ctypes.RTLD_GLOBAL)
gemm, n = ctypes.CDLL(None).cblas_dgemm, 64
a, c = (ctypes.c_double * n**2)(), (ctypes.c_double * n**2)()
arguments = 101, 111, 111, n, n, n, ctypes.c_double(1), a, n, a, n, ctypes.c_double(0), c, n
class Product:
    def __init__(self):
        gemm(*arguments)
    def __getitem__(self, index):
        return gemm(*arguments)
    @property
    def value(self):
        return gemm(*arguments)
def generate(x):
    yield x.value
def work(_):
    for _ in range(40):
        x = Product()
        for _ in generate(x):
            x[0], x[1]
with concurrent.futures.ThreadPoolExecutor(3) as pool:
    list(pool.map(work, range(3)))
"""
THREADS = """
import os, numpy as np, threadpoolctl
a = np.ones((600, 600))
for limit in 1, 2:
    with threadpoolctl.threadpool_limits(limit):
        before = len(os.listdir("/proc/self/task"))
        a @ a
        print(len(os.listdir("/proc/self/task")) - before)
"""


def test_wheels(library):
    exact, trace = traced(library, sys.executable, "-c", WHEELS)
    assert [site.routine for site in trace.sites] == ["gemm", "gemm", "syrk", "gemm", "gesv"]
    assert trace.sites[0].description == "<string>:5 in dot"
    assert trace.sites[1].stack[-2:] == ("<string>:7 in größe", "<string>:8 in <module>")
    output, again = traced(library, sys.executable, "-c", WHEELS, plan=lowering(trace))
    assert [site.taken_calls for site in again.sites] == [1] * 5
    assert output != exact
    np.testing.assert_allclose(np.array(output.split(), float), np.array(exact.split(), float), rtol=1e-3)


@needs_blas
def test_keys_survive_specialisation_and_threads(library):
    trace = traced(library, sys.executable, "-c", SPECIALISED)[1]
    assert [site.calls for site in trace.sites] == [120] * 4
    assert all(site.description.startswith("<string>:") for site in trace.sites)


@pytest.mark.skipif(available_threads() < 2, reason="OpenBLAS uses no more threads than there are cores")
def test_follows_a_change_of_the_blas_threads(library):
    variables = {"MOTUNE_FORCE": "own", "OPENBLAS_NUM_THREADS": "2"}
    assert traced(library, sys.executable, "-c", THREADS, variables=variables)[0].split() == ["0", "1"]
