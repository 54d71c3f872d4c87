"""Least squares by SGD, on data that is rounded at random to a few bits, as in ZipML. One call is one epoch.

The gradient has two products. Each draws its own rounding of the data, so their errors do not multiply into a bias.
"""

import functools

import numpy as np

import motune

ROWS, FEATURES, BATCH, EPOCHS = 20_000, 500, 256, 16
#: The relative rise in the loss.
BUDGET = 0.01


def epoch(data, targets, x, rate):
    for start in range(0, len(data), BATCH):
        b = slice(start, start + BATCH)
        x = x - rate / BATCH * (data[b].T @ (data[b] @ x - targets[b]))
    return x


def problem(rows, features, seed=0):
    """Features uniform in (−1, 1), a signal of variance 1, and noise of 0.3."""
    random = np.random.default_rng(seed)
    data = 2 * random.random((rows, features), np.float32) - 1
    truth = random.standard_normal(features, np.float32)
    truth *= np.sqrt(3) / np.linalg.norm(truth)
    return data, data @ truth + np.float32(0.3) * random.standard_normal(rows, np.float32)


def train(run, features, rate, epochs=EPOCHS, first=0, x=None):
    """The model after each epoch, with a step that falls as 1/(1 + epoch)."""
    x = np.zeros(features, np.float32) if x is None else x
    return [x := run(x, rate / (1 + number)) for number in range(first, epochs)]


def loss(data, targets, x):
    return float(np.mean(np.square(data @ x - targets, dtype=float)))


def tune(data, targets, rate, levels, **options):
    """The samples are early and late epochs, so that the guard knows both."""
    original, features = functools.partial(epoch, data, targets), data.shape[1]
    models = [np.zeros(features, np.float32), *train(original, features, rate)]

    def final_loss(reference, result):
        """Each finishes with the last two epochs, which forget the noise of a large step."""
        expected, found = (
            train(original, features, rate, first=EPOCHS - 2, x=x.value)[-1] for x in (reference, result)
        )
        return loss(data, targets, found) / loss(data, targets, expected) - 1

    samples = [(models[number], rate / (1 + number)) for number in (0, 1, EPOCHS // 2, EPOCHS - 1)]
    return motune.tune(original, samples, BUDGET, metric=final_loss, levels=levels, holdout=[], **options)


if __name__ == "__main__":
    data, targets = problem(ROWS, FEATURES)
    tuned = tune(data, targets, 0.3, ["sr8", "sr4", "sr2", "sr1"])
    print(tuned.report)

    for name, run in {"NumPy": functools.partial(epoch, data, targets), "tuned": tuned}.items():
        print(f"{name}: a final loss of {loss(data, targets, train(run, FEATURES, 0.3)[-1]):.5f}")
