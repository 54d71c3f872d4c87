"""Ways to make a sample unlike those that a program was tuned on. Each draws its strength, and what it applies to.

One that does not apply to a program gives None.
"""

from collections.abc import Callable

import numpy as np
import scipy.fft

from benchmarks.everyday import Program, Random, Sample


def outlier_columns(program: Program, sample: Sample, random: Random) -> Sample:
    """A few columns of the first argument grow. Half the time, what they meet in the second shrinks as much."""
    first, *rest = sample
    scales = np.ones(first.shape[-1])
    scales[random.choice(len(scales), random.integers(1, 5))] = 10 ** random.uniform(1, 4)
    if rest and random.random() < 0.5 and len(scales) in rest[0].shape[-2:]:
        rest[0] = rest[0] / (scales if rest[0].shape[-1] == len(scales) else scales[:, None])
    return first * scales, *rest


def heavy_tails(program: Program, sample: Sample, random: Random) -> Sample:
    """Student's t, with 1 to 4 degrees of freedom."""
    degrees = random.uniform(1, 4)
    return _on_some(sample, random, lambda x: random.standard_t(degrees, x.shape))


def scales(program: Program, sample: Sample, random: Random) -> Sample:
    """From 1e-20 to 1e20. Half are within 100 of 1, where a guard can most easily let too much through."""
    scale = 10 ** (random.uniform(-1, 1) * random.choice([2, 20]))
    return _on_some(sample, random, lambda x: x * scale)


def common_offset(program: Program, sample: Sample, random: Random) -> Sample:
    offset = 10 ** random.uniform(0, 4)
    return _on_some(sample, random, lambda x: x + offset)


def cancelling(program: Program, sample: Sample, random: Random) -> Sample:
    """At their usual magnitude, the first argument's rows are all but orthogonal to what they are multiplied by, or
    all rows lie in one tight cluster."""
    left = 10 ** random.uniform(-4, -0.5)
    if program.partner and random.random() < 0.5:
        basis = np.linalg.qr(program.partner(sample))[0]
        return sample[0] - (1 - left) * (sample[0] @ basis) @ basis.T, *sample[1:]
    centres = {x.shape[-1]: random.standard_normal(x.shape[-1]) for x in sample}
    return tuple(centres[x.shape[-1]] + left * x for x in sample)


def uneven_rows(program: Program, sample: Sample, random: Random) -> Sample:
    """Each row has a scale of its own, over up to four powers of ten."""
    width = random.uniform(0.5, 2)
    return _on_some(sample, random, lambda x: x * 10 ** random.uniform(-width, width, (*x.shape[:-1], 1)))


def sparsity(program: Program, sample: Sample, random: Random) -> Sample:
    """From half to 99% of the entries are zero."""
    kept = 10 ** random.uniform(-2, -0.3)
    return _on_some(sample, random, lambda x: x * (random.random(x.shape) < kept))


# Under the rest, each operand has the same range and much the same entries as in the samples.


def near_duplicate_columns(program: Program, sample: Sample, random: Random) -> Sample:
    """Conditioning: a few columns of the first argument all but repeat others."""
    x, left = sample[0].astype(float), 10 ** random.uniform(-3, 0)
    copies, originals = random.choice(x.shape[-1], (2, random.integers(1, 5)), replace=False)
    x[..., copies] = (x[..., originals] + left * x[..., copies]) / np.hypot(1, left)
    return x, *sample[1:]


def decaying_spectrum(program: Program, sample: Sample, random: Random) -> Sample:
    """Conditioning: the first argument's columns are mixed, so that its singular values fall by up to 1,000."""
    n = sample[0].shape[-1]
    spectrum = np.geomspace(1, 10 ** random.uniform(-3, -0.3), n)
    mixed = scipy.fft.dct(sample[0] * random.permutation(spectrum), norm="ortho")
    return mixed / np.sqrt(np.mean(spectrum**2)), *sample[1:]


def close_terms(program: Program, sample: Sample, random: Random) -> Sample | None:
    return program.close_terms and program.close_terms(sample, 10 ** random.uniform(-4, 0))


def near_tie(program: Program, sample: Sample, random: Random) -> Sample | None:
    return program.near_tie and program.near_tie(sample, 10 ** random.uniform(-5, 0))


def other_route(program: Program, sample: Sample, random: Random) -> Sample | None:
    return program.other_route and program.other_route(sample, random)


def _on_some(sample: Sample, random: Random, change: Callable[[np.ndarray], np.ndarray]) -> Sample:
    """All the arguments, or one of them."""
    only = random.integers(len(sample)) if random.random() < 0.5 else None
    return tuple(change(x) if only in (None, index) else x for index, x in enumerate(sample))


#: None of these ran while the guard was being written, so their figures are given apart.
HELD_OUT = [heavy_tails, uneven_rows, sparsity, decaying_spectrum]
SHIFTS = [outlier_columns, scales, common_offset, cancelling, near_duplicate_columns, close_terms, near_tie]
SHIFTS += [other_route, *HELD_OUT]
