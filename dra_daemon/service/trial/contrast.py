"""The difference between paired blocks, with its confidence interval."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

from dra_daemon.service.protocol import Contrast

FEWEST_PAIRS = 6
CONFIDENCE = 0.95


def contrast(pairs: Sequence[tuple[float, float]]) -> Contrast | None:
    """Each pair is with dra, then without.

    Load drifts, so neighbouring blocks are alike. But a coin decides their order, so where dra
    changes nothing, each pair's difference is as likely positive as negative, whatever the others'.
    """
    if len(pairs) < FEWEST_PAIRS:
        return None
    differences = [on - off for on, off in pairs]
    margin = student_quantile(len(pairs) - 1) * stdev(differences) / math.sqrt(len(pairs))
    on, off = (fmean(side) for side in zip(*pairs, strict=True))
    return Contrast(on, off, on - off - margin, on - off + margin)


def student_quantile(freedom: int) -> float:
    """By its series in 1 / freedom, which is within 0.1% from five degrees on."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return math.fsum(term / freedom**power for power, term in enumerate(terms))
