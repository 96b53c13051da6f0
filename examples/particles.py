"""Particles under their own gravity, spread over whatever CPUs the job has.

Run it with `python examples/particles.py`.
"""

import time

import numpy as np
from numpy.typing import NDArray

from dra_daemon import balance

Array = NDArray[np.float64]

PARTICLES = 3072
BLOCKS = 96
STEPS = 30
TIME_STEP = 0.01
SOFTENING = 0.05


def initial_blocks(particles: int = PARTICLES, blocks: int = BLOCKS) -> list[Array]:
    """A cloud at rest. Each block has the shape (position or velocity, axis, particle)."""
    positions = np.random.default_rng(0).normal(size=(3, particles))
    return np.array_split(np.stack([positions, np.zeros_like(positions)]), blocks, axis=2)


def all_positions(blocks: list[Array]) -> Array:
    return np.concatenate([block[0] for block in blocks], axis=1)


def advance(block: Array, everyone: Array) -> Array:
    """Move one block of particles one time step, pulled by all the others."""
    position, velocity = block
    acceleration = np.empty_like(position)
    for particle in range(position.shape[1]):
        offset = everyone - position[:, particle, None]
        distance_squared = (offset * offset).sum(axis=0) + SOFTENING**2
        pull = offset / (distance_squared * np.sqrt(distance_squared))
        acceleration[:, particle] = pull.mean(axis=1)
    velocity = velocity + TIME_STEP * acceleration
    return np.stack([position + TIME_STEP * velocity, velocity])


def simulate(blocks: list[Array], steps: int = STEPS) -> list[Array]:
    # `advance` changes nothing outside its result, so running it twice is harmless.
    return balance.run(advance, blocks, steps, shared=all_positions, repeatable=True)


if __name__ == "__main__":
    started = time.perf_counter()
    radius = np.linalg.norm(all_positions(simulate(initial_blocks())), axis=0).mean()
    seconds = time.perf_counter() - started
    print(f"{PARTICLES} particles, {STEPS} steps, {seconds:.2f} s; mean radius {radius:.12f}")
