"""Ways to make a sample unlike those that a program was tuned on. Each draws its strength, and what it applies to."""

from collections.abc import Callable

import numpy as np

from benchmarks.everyday import Program, Sample

Random = np.random.Generator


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


def _on_some(sample: Sample, random: Random, change: Callable[[np.ndarray], np.ndarray]) -> Sample:
    """All the arguments, or one of them."""
    only = random.integers(len(sample)) if random.random() < 0.5 else None
    return tuple(change(x) if only in (None, index) else x for index, x in enumerate(sample))


SHIFTS = [outlier_columns, heavy_tails, scales, common_offset, cancelling]
