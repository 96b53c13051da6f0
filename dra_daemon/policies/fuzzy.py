"""Fuzzy rulebases: one rule for each combination of the inputs' categories."""

from collections.abc import Sequence

import numpy as np

from dra_daemon.arrays import Floats


def firing(memberships: Sequence[Floats]) -> Floats:
    """Each rule's normalised weight, the φ of the paper's eq. 1.

    Every input brings an array whose last axis holds its degree in each category. Rules are
    ordered as `itertools.product` orders the categories.
    """
    weights = memberships[0]
    for degrees in memberships[1:]:
        combined = weights[..., :, None] * degrees[..., None, :]
        weights = combined.reshape(*combined.shape[:-2], -1)
    normalised: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return normalised


def triangles(position: Floats, categories: int) -> Floats:
    """Degrees in triangular categories centred on 0, 1, 2…; the outer two are open-ended."""
    inside = np.minimum(np.maximum(position, 0.0), categories - 1)
    return np.maximum(1.0 - np.abs(inside[..., None] - np.arange(categories)), 0.0)
