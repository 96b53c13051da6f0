"""What an operator can set without dra: kernel weights that never change."""

from collections.abc import Sequence

from dra_daemon.backends.interface import DEFAULT_WEIGHT, IDLE, MOST_WEIGHT


def equal(weights: Sequence[float]) -> list[int]:
    return [DEFAULT_WEIGHT] * len(weights)


def proportional(weights: Sequence[float]) -> list[int]:
    scale = min(DEFAULT_WEIGHT, MOST_WEIGHT / max(weights))
    return [max(round(weight * scale), 1) for weight in weights]


def lightest_idle(weights: Sequence[float]) -> list[int]:
    return [
        IDLE if weight == min(weights) < max(weights) else kernel_weight
        for weight, kernel_weight in zip(weights, proportional(weights), strict=True)
    ]
