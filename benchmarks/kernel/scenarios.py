"""The hosts and loads that contenders are judged on."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

RATE_STEP_S = 0.01


@dataclass(frozen=True)
class Bursts:
    """CPUs needed: `high` for the first third of each period, and `low` otherwise."""

    low: float
    high: float
    period_s: float = 6.0
    phase_s: float = 0.0

    def cpus(self, times_s, traces):
        rising = (times_s + self.phase_s) % self.period_s < self.period_s / 3
        return np.where(rising, self.high, self.low)


@dataclass(frozen=True)
class Wave:
    low: float
    high: float
    period_s: float

    def cpus(self, times_s, traces):
        swing = (1 - np.cos(2 * np.pi * times_s / self.period_s)) / 2
        return self.low + (self.high - self.low) * swing


@dataclass(frozen=True)
class Trace:
    """A file of request rates, played `per_s` lines a second and scaled to a mean of `mean`."""

    file: str
    per_s: float
    mean: float

    def cpus(self, times_s, traces):
        rates = np.loadtxt(Path(traces) / self.file)
        return rates[(times_s * self.per_s).astype(int) % len(rates)] * self.mean / rates.mean()


@dataclass(frozen=True)
class Pool:
    """Poisson jobs of `job_ms` of CPU time, or `threads` that never rest."""

    name: str
    weight: float
    job_ms: float = 0.0
    demand: Bursts | Wave | Trace | None = None
    threads: int = 0
    in_system_slice: bool = False

    def arrivals_s(self, seconds, seed, traces=None):
        """A longer run starts with the same arrivals as a shorter one."""
        counting, spacing = np.random.default_rng([seed, zlib.crc32(self.name.encode())]).spawn(2)
        steps_s = np.arange(round(seconds / RATE_STEP_S)) * RATE_STEP_S
        expected = self.demand.cpus(steps_s + RATE_STEP_S / 2, traces) / self.job_ms
        starts_s = np.repeat(steps_s, counting.poisson(expected * 1000 * RATE_STEP_S))
        return np.sort(starts_s + spacing.uniform(0, RATE_STEP_S, len(starts_s)))


@dataclass(frozen=True)
class Scenario:
    cpus: int
    pools: tuple[Pool, ...]

    @property
    def heaviest(self):
        return max(self.pools, key=lambda pool: pool.weight)

    @property
    def lightest(self):
        """None where all weights are equal."""
        lightest = min(self.pools, key=lambda pool: pool.weight)
        return lightest if lightest.weight < self.heaviest.weight else None

    @property
    def saturated(self):
        return bool(self.lightest and self.lightest.threads >= self.cpus)

    @property
    def needs_traces(self):
        return any(isinstance(pool.demand, Trace) for pool in self.pools)


def host(cpus, *pools):
    return Scenario(cpus, pools)


def batch(threads):
    return Pool("batch", 1, threads=threads)


def steady(cpus):
    return Bursts(cpus, cpus)


REPORTED = {
    "shop": host(
        12, Pool("web", 20, 2, Bursts(2, 5)), Pool("db", 8, 10, Bursts(1, 3, 6, 3)), batch(16)
    ),
    "cache": host(8, Pool("cache", 50, 0.5, Bursts(1, 2, 12)), batch(12)),
    "small": host(4, Pool("app", 25, 5, Wave(0.6, 1.6, 12)), batch(6)),
    "wide": host(
        24, Pool("front", 30, 8, Wave(4, 9, 12)), Pool("back", 5, 40, Bursts(3, 6, 12)), batch(32)
    ),
    "nested": host(8, Pool("api", 15, 4, Bursts(2, 4, 12), in_system_slice=True), batch(8)),
    "trace": host(12, Pool("web", 20, 6, Trace("autothrottle_bursty.txt", 30, 4)), batch(16)),
    "tenants": host(12, *(Pool(f"tenant{n}", 1, 5, Bursts(1, 7, 6, 2 * n)) for n in range(3))),
    "builds": host(12, Pool("api", 10, 1, steady(3)), Pool("ci", 1, 300, Bursts(2, 12))),
}

DEVELOPMENT = {
    "store": host(
        10, Pool("web", 16, 3, Bursts(1.5, 4, 6)), Pool("db", 6, 15, Wave(1, 2.5, 12)), batch(14)
    ),
    "proxy": host(6, Pool("proxy", 40, 1.5, Bursts(1, 2.2, 12)), batch(8)),
    "search": host(16, Pool("search", 10, 20, Wave(3, 9, 12)), batch(20)),
    "two-hogs": host(
        8, Pool("web", 25, 4, Bursts(1.5, 3, 12)), Pool("etl", 3, threads=8), batch(8)
    ),
    "renders": host(8, Pool("api", 8, 2, steady(2)), Pool("jobs", 1, 200, Bursts(1.5, 8))),
}

OVERLOADED = {
    "swamped": host(8, Pool("web", 8, threads=12), Pool("db", 3, threads=8), batch(8)),
    "crowded": host(2, *(Pool(f"pool{n}", 2**n, threads=2) for n in range(5))),
}
"""Every pool wants the whole host. These show only whether one starves."""

ALL = REPORTED | DEVELOPMENT | OVERLOADED
