"""Complex values, compiled and compared with NumPy."""

import subprocess

import numpy as np
import pytest
import scipy.linalg

import motune
from motune.errors import TraceError
from motune.ir.ops import MatMul

C = np.array([[1 + 2j, -0.5j, 3], [0.25, 1 - 1j, -2 + 1j], [2j, 1, -1]])


def waves(*shape, dtype=complex, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=(*shape, 2)).view(complex)[..., 0].astype(dtype)


def definite(z):
    return z @ z.conj().T + 3 * np.eye(len(z), dtype=z.real.dtype)


def in_place(z, w):
    z[1:] *= w[:-1]
    z.real[0] += 1
    w.imag[:, 1] = z.real[:, 0]
    return z[0]


def mandelbrot(z, w):
    x = np.zeros_like(z)
    for _ in range(2000):
        x = x * x / 8 + w / 4
        if np.abs(x).max() > 100:
            break
    return x


CASES = {
    "arithmetic": lambda z, w: (z + w, z - 2, 1j * z * w, z / w, -z, 1 / z, z**2, z**-1, np.square(w), z * w.real),
    "parts": lambda z, w: (z.real, np.imag(z), z.conj(), np.conj(w.T), abs(z), np.angle(z), np.angle(w.real, deg=True)),
    "functions": lambda z, w: (
        np.exp(z),
        np.log(z),
        np.sqrt(z),
        z**w,
        z**0.5,
        np.sin(z),
        np.cos(z),
        np.sinh(z),
        np.cosh(z),
    ),
    "from_reals": lambda z, w: (
        np.exp(1j * z.real),
        z.real + 1j * w.imag,
        z.real.astype(z.dtype),
        z.astype(np.complex64),
    ),
    "tests": lambda z, w: (z == w, z != z, np.isfinite(z), np.isnan(z), np.isinf(z), np.allclose(z, w), z.any()),
    "reductions": lambda z, w: (z.sum(), z.mean(0), z.cumsum(1), z.var(), z.std(1), np.trace(z), np.diff(z)),
    "norms": lambda z, w: [np.linalg.norm(z, ord) for ord in (None, 1, np.inf, 2)] + [np.linalg.norm(z[0], 3)],
    "products": lambda z, w: (z @ w, z @ w.real, z.real @ w[0], np.vdot(z, w), np.vecdot(z, w), np.outer(z[0], w[1])),
    "contractions": lambda z, w: (
        np.einsum("ij,kj->ik", z, w),
        np.kron(z, w),
        np.linalg.matrix_power(z, 3),
        z[:, :3] @ C,
    ),
    "negative_powers": lambda z, w: [np.linalg.matrix_power(definite(z) + w, n) for n in (-1, -3)],
    "variance_into_out": lambda z, w: (z.var(0, out=w.real[0]), np.std(z, 1, None, w.imag[1], 1)),
    **({"vecmat": lambda z, w: (np.vecmat(z[0], w), np.matvec(z, w[0]))} if hasattr(np, "vecmat") else {}),
    "moves": lambda z, w: (
        np.concatenate([z, w.real]),
        z[[2, 0]],
        np.where(z.real > 0, z, 0),
        np.triu(w),
        np.diag(z[0]),
    ),
    "scalars": lambda z, w: (
        z * complex(w[0, 0].real, 2),
        z * (1j * float(w.real[0, 0])),
        z[0, 0].item(),
        z[1, 1].imag,
    ),
    "solve": lambda z, w: (
        np.linalg.solve(definite(z) + w, w),
        np.linalg.solve(definite(z).real, w[0]),
        np.linalg.inv(definite(z)),
    ),
    "cholesky": lambda z, w: (np.linalg.cholesky(definite(z)), np.linalg.cholesky(definite(z), upper=True)),
    "hermitian": lambda z, w: [
        scipy.linalg.solve(definite(z), w, assume_a=kind) for kind in ("pos", "her", "gen", "sym")
    ],
    "cho_solve": lambda z, w: [
        scipy.linalg.cho_solve(scipy.linalg.cho_factor(definite(z), x), w) for x in (False, True)
    ],
    "host": lambda z, w: (
        np.fft.ifft(np.fft.fft(z) * w),
        np.fft.rfft(z.real),
        np.linalg.eigvalsh(definite(z)),
        np.linalg.det(z),
    ),
    "linspace": lambda z, w: (
        np.linspace(z[0, 0], w[0, 0], 5),
        np.linspace(0, z.real[0], 4, endpoint=False, retstep=True),
    ),
    "in_place": in_place,
    "loop": mandelbrot,
}


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("name", CASES)
def test_compiled_results_are_numpys(name, dtype):
    function, tolerance = CASES[name], 2000 * np.finfo(dtype).eps
    compiled = motune.compile(function, (waves(4, 4, dtype=dtype), waves(4, 4, dtype=dtype, seed=1)))
    assert str(motune.parse(text := str(compiled._first.capture.graph))) == text
    for n in (4, 6):
        ours, theirs = ([waves(n, n, dtype=dtype, seed=2), waves(n, n, dtype=dtype, seed=3).T] for _ in range(2))
        pairs = zip(
            *(motune.frontends.nesting.leaves([f(*x), x]).values() for f, x in ((compiled, ours), (function, theirs))),
            strict=True,
        )
        for got, expected in pairs:
            assert type(got) is type(expected)
            np.testing.assert_allclose(
                got,
                expected,
                rtol=max(tolerance, 1e-6 * (np.asarray(got).itemsize == 8 and np.iscomplexobj(got))),
                atol=tolerance,
                strict=True,
            )
    assert compiled.fallbacks == 0


def test_a_quotient_does_not_overflow_before_numpys_does():
    z, w = np.array([1e300 + 1e300j, 1, 1j, 0]), np.array([1e300 - 1e300j, 1e-300j, 0, 0])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(motune.compile(np.divide, (z, w))(z, w), z / w)


@pytest.mark.parametrize("step", [1e-30, 1])
def test_a_product_at_its_own_precision_keeps_a_tiny_imaginary_part(step):
    x, y = np.random.default_rng(0).random((2, 520, 520))
    compiled = motune.compile(lambda z: z @ z, (x + 1j * y,))
    np.testing.assert_allclose(compiled(x + 1j * step * y).imag, step * (x @ y + y @ x), rtol=1e-13)


@pytest.mark.parametrize("level", ["fp64", "fp32", "int16", "bf16", "int8"])
def test_a_product_is_one_site_of_three_or_four_real_ones(level):
    z, w = waves(130, 140), waves(140, 150)
    compiled = motune.compile(lambda a, b: a @ b, (z, w), level=level, guard=True)
    (site,) = compiled.report.sites
    products = [op.operator for op in compiled._first.finalized.walk() if isinstance(op.operator, MatMul)]
    assert [each.level for each in products] == [site.level] * (4 if level == "fp64" else 3)
    assert site.level == level
    z, w = waves(130, 140, seed=1), waves(140, 150, seed=1)
    nominal = motune.levels.level_named(level).nominal_error
    assert nominal / 10 < np.linalg.norm(compiled(z, w) - z @ w) / np.linalg.norm(z @ w) + 1e-16 < nominal * 4
    assert compiled.fallbacks == 0


def test_a_tuned_program_holds_its_budget_in_a_file_and_as_an_executable(tmp_path):
    weights = waves(160, 160)

    def beams(x):
        return np.exp(0.01j * (x @ weights).real) * (x @ weights.conj().T)

    tuned = motune.tune(beams, [(waves(160, 160, seed=seed),) for seed in range(1, 4)], 1e-3, threads=1)
    x = waves(160, 160, seed=9)
    tuned.save(tmp_path / "beams.motune")
    np.save(tmp_path / "x.npy", x.astype(">c16"))
    subprocess.run([tuned.export(tmp_path / "beams"), "x.npy", "-o", "out"], cwd=tmp_path, check=True)
    for result in (tuned(x), motune.load(tmp_path / "beams.motune")(x), np.load(tmp_path / "out" / "0.npy")):
        assert np.linalg.norm(result - beams(x)) <= 1e-3 * np.linalg.norm(result)


def test_the_guard_sees_a_complex_product_cancel():
    z, w = waves(140, 140), waves(140, 140, seed=1)
    compiled = motune.compile(lambda a, b, c: a @ b - c, (z, w, z), level="int8", guard=True)
    np.testing.assert_allclose(compiled(z, w, z @ w + 1e-3), np.full_like(z, -1e-3), atol=1e-9)
    assert compiled.fallbacks == 1


@pytest.mark.parametrize("function", [np.cov, np.max, np.nan_to_num, np.tanh, np.cumprod])
def test_a_function_that_has_no_complex_rule_is_refused(function):
    with pytest.raises(TraceError, match="complex"):
        motune.trace(lambda z: function(z), (waves(3, 3),))
