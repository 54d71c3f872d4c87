"""Crops of the photographs that come with scikit-image, as an image model takes them."""

import numpy as np
from skimage import data, transform

SIDE = 224
#: The mean and the standard deviation of pixels in [0, 1].
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Feed = dict[str, np.ndarray]


def known(mean: object, deviation: object) -> list[Feed]:
    return _crops([data.astronaut(), data.chelsea(), data.rocket(), data.retina()], 1, mean, deviation)


def fresh(each: int, mean: object, deviation: object) -> list[Feed]:
    return _crops([data.coffee(), data.stereo_motorcycle()[0], data.hubble_deep_field()], each, mean, deviation)


def _crops(photographs: list[np.ndarray], each: int, mean: object, deviation: object) -> list[Feed]:
    random, feeds = np.random.default_rng(0), []
    for photograph in photographs * each:
        side = int(min(photograph.shape[:2]) * random.uniform(0.6, 1))
        top, left = (random.integers(extent - side + 1) for extent in photograph.shape[:2])
        pixels = transform.resize(photograph[top : top + side, left : left + side], (SIDE, SIDE))
        feeds.append({"pixel_values": np.array([((pixels - mean) / deviation).transpose(2, 0, 1)], np.float32)})
    return feeds
