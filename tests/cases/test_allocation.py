"""A failed allocation is an error that the process survives. A limit on the address space makes real ones fail."""

import resource
import subprocess
import sys

import numpy as np

import motune

SCARCE = """
import mmap, resource, sys
import numpy as np
import motune

def outer(x, y):
    return np.tanh(x @ y)

def spectrum(x, y):
    return (np.tanh(x @ y) @ x).sum()

small, large = ((np.ones((n, 4), np.float32), np.ones((4, n), np.float32)) for n in (64, 8192))
programs = [motune.compile(motune.trace(each, large), large, threads=1) for each in (outer, spectrum)]
modest = motune.compile(outer, small, threads=1)
modest(*small)

used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
resource.setrlimit(resource.RLIMIT_AS, (used + (128 << 20), resource.RLIM_INFINITY))
attempts = [
    *(lambda each=each: each(*large) for each in programs),
    lambda: modest(*large),
    lambda: motune.trace(outer, large),
    lambda: motune.tune(outer, [large], 1e-3),
]
for attempt in attempts:
    try:
        attempt()
    except motune.MotuneError as error:
        print(isinstance(error, MemoryError), str(error).splitlines()[0])
np.testing.assert_allclose(modest(*small), outer(*small), rtol=1e-5)
"""


def test_in_a_call_a_trace_and_a_search(tmp_path):
    (script := tmp_path / "scarce.py").write_text(SCARCE)
    lines = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 5
    assert all(line.startswith("True there is not enough memory to") for line in lines)


def test_in_an_executable(tmp_path):
    np.save(path := tmp_path / "x.npy", x := np.ones((4096, 4), np.float32))
    executable = motune.compile(lambda x: np.tanh(x @ x.T) @ x, (x,), threads=1).export(tmp_path / "program")

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (32 << 20, 32 << 20))

    run = subprocess.run([executable, path, "-o", tmp_path / "out"], capture_output=True, text=True, preexec_fn=limit)
    assert run.returncode == 1
    assert "not enough memory" in run.stderr
