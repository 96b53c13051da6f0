"""The paper's value function: eq. 1 over sigmoid categories, with one set of rules per pool.

States have the axes (pool, state, input). Values are discounted task-seconds of waiting, before
the pool's weight, so that they outlive a change of weight.
"""

from itertools import product

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.arrays import Floats
from dra_daemon.config.frl import Membership
from dra_daemon.policies.fuzzy import firing

_NAMES = {2: ("small", "large"), 3: ("small", "medium", "large")}


class Categories:
    """Evenly spaced around `mid`. Going outward, one sigmoid hands each over to the next.

    With three, these are the paper's Large, its mirror image, and what is left for Medium.
    """

    def __init__(self, settings: Membership) -> None:
        count, reach = settings.categories, settings.max - settings.mid
        self.names = _NAMES.get(count, tuple(f"level {n + 1} of {count}" for n in range(count)))
        self.places = np.linspace(-1.0, 1.0, count)
        self.middle = (count - 1) // 2
        edges, identity = np.arange(count - 1), np.eye(count)
        rising = edges >= self.middle
        inner, outer = edges + ~rising, edges + rising
        self._origins = settings.mid + reach * self.places[inner]
        self._stretch = np.where(rising, 1.0, -1.0) * (count - 1) / 2
        self._at_middle, self._handover = identity[self.middle], identity[outer] - identity[inner]

    def degrees(self, states: Floats, sigmoids: Floats) -> Floats:
        """Adds an axis of categories."""
        a, _, sigmoid = self._sigmoid(states, sigmoids)
        degrees: Floats = self._at_middle + (sigmoid - 1 / (1 + a)) @ self._handover
        return degrees

    def slopes(self, states: Floats, sigmoids: Floats) -> tuple[Floats, Floats]:
        """The derivatives of `degrees` by log a and by log b."""
        a, exponent, sigmoid = self._sigmoid(states, sigmoids)
        bell = sigmoid * (1 - sigmoid)
        return (a / (1 + a) ** 2 - bell) @ self._handover, (exponent * bell) @ self._handover

    def _sigmoid(self, states: Floats, sigmoids: Floats) -> tuple[Floats, Floats, Floats]:
        a, b = sigmoids[:, 0, None, None, None], sigmoids[:, 1, None, None, None]
        exponent = b * np.maximum((states[..., None] - self._origins) * self._stretch, 0.0)
        return a, exponent, 1 / (1 + a * np.exp(-exponent))


class Rulebase(Struct, frozen=True):
    categories: Categories
    inputs: tuple[str, ...]
    sigmoids: Floats
    """Each pool's a and b."""
    outputs: Floats
    """Each pool's p, in the order of `conditions`."""

    def conditions(self) -> list[str]:
        return [
            " and ".join(f"{name} is {word}" for name, word in zip(self.inputs, words, strict=True))
            for words in product(self.categories.names, repeat=len(self.inputs))
        ]

    def strengths(self, states: Floats) -> Floats:
        return _fire(self.categories.degrees(states, self.sigmoids))

    def values(self, states: Floats) -> Floats:
        return self._weigh(self.strengths(states))

    def sigmoid_gradient(self, states: Floats) -> Floats:
        """The derivatives of `values` by log a and log b, along a new last axis."""
        degrees = self.categories.degrees(states, self.sigmoids)
        values = self._weigh(_fire(degrees))
        # The value is linear in each input's degrees, so these differences are exact.
        masks = np.eye(len(self.inputs))[:, :, None]
        by_parameter = [
            np.sum([self._weigh(_fire(degrees + slopes * mask)) - values for mask in masks], axis=0)
            for slopes in self.categories.slopes(states, self.sigmoids)
        ]
        return np.stack(by_parameter, axis=-1)

    def monotone(self) -> "Rulebase":
        """Level out every fall with CPU or memory use, outward from the well-visited middle."""
        middle, count = self.categories.middle, len(self.categories.names)
        grid = self.outputs.reshape(-1, *[count] * len(self.inputs)).copy()
        for axis in (1, 2):
            layers = grid.swapaxes(0, axis)
            layers[middle:] = np.maximum.accumulate(layers[middle:])
            layers[middle::-1] = np.minimum.accumulate(layers[middle::-1])
        return replace(self, outputs=grid.reshape(self.outputs.shape))

    def _weigh(self, strengths: Floats) -> Floats:
        values: Floats = (strengths @ self.outputs[:, :, None])[..., 0]
        return values


def _fire(degrees: Floats) -> Floats:
    return firing([degrees[:, :, column] for column in range(degrees.shape[2])])
