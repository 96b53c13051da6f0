"""What one run cost, from the waits that its jobs timed and the CPU that its pools used."""

import json
from dataclasses import dataclass

import numpy as np

from dra_daemon.service.history.reader import read_history
from dra_daemon.units import parse_cpu_list


@dataclass(frozen=True)
class Score:
    cost: float
    """Σ weight × waiting tasks, less the spinning threads that no CPU could have served."""
    waiting: dict[str, float]
    used: dict[str, float]
    p99_wait_ms: float
    """Of the heaviest pool."""
    spare_share: float
    """How much of what the jobs left over went to the spinning threads."""


class Record:
    def __init__(self, run):
        self.run, self.folder = run, run.folder
        self.result = json.loads((self.folder / "result.json").read_text())
        self.times_s = np.array([second["time_s"] for second in self.result["seconds"]])

    def series(self, pool, file):
        return [second["pools"][pool.name][file] for second in self.result["seconds"]]

    def used_s(self, pool):
        return np.array([int(text.split()[1]) / 1e6 for text in self.series(pool, "cpu.stat")])

    def cpu_counts(self, pool):
        lists = self.series(pool, "cpuset.cpus.effective")
        return np.array([len(parse_cpu_list(text)) or self.run.scenario.cpus for text in lists])

    def whole_cost(self):
        return self.score(self.run.first_s, self.run.last_s).cost

    def seen_share(self):
        """What dra measured of the heaviest pool's waiting, over what its jobs timed."""
        pool, history = self.run.scenario.heaviest, read_history(self.folder / "state")
        # At first, jobs also queue for a thread, which no kernel shows.
        first_s, column = 12, history.pools.index(pool.name)
        seen_s = history.cpu_waiting[first_s:, column] @ history.elapsed_s[first_s:]
        return seen_s / self.waits_s(pool, first_s, self.run.seconds).sum()

    def looks_per_s(self):
        service = self.result["status"]["service"]
        return service["looks"] / service["uptime_s"]

    def writes_per_s(self):
        """Each move of a fence and each change of class is one write."""
        service = self.result["status"]["service"]
        changes = service["move_counts"].get("cpu", 0) + service["event_counts"].get(
            "idle_class", 0
        )
        return changes / service["uptime_s"]

    def waits_s(self, pool, first_s, last_s):
        arrivals_s = np.fromfile(self.folder / f"{pool.name}.arrivals")
        return np.fromfile(self.folder / pool.name)[(arrivals_s >= first_s) & (arrivals_s < last_s)]

    def score(self, first_s, last_s):
        """The times are the scenario's, not the run's."""
        first_s, last_s = first_s - self.run.first_s, last_s - self.run.first_s
        scenario, elapsed_s = self.run.scenario, self.times_s[last_s] - self.times_s[first_s]
        used = {
            pool.name: float(np.ptp(self.used_s(pool)[[first_s, last_s]]) / elapsed_s)
            for pool in scenario.pools
        }
        spare = scenario.cpus - sum(used[pool.name] for pool in scenario.pools if pool.demand)
        waiting, left = {}, spare
        for pool in sorted(scenario.pools, key=lambda pool: -pool.weight):
            if pool.demand:
                waiting[pool.name] = float(self.waits_s(pool, first_s, last_s).sum() / elapsed_s)
            else:
                waiting[pool.name] = min(pool.threads, left) - used[pool.name]
                left -= min(pool.threads, left)
        heaviest = scenario.heaviest
        waits_s = self.waits_s(heaviest, first_s, last_s) if heaviest.demand else [np.nan]
        return Score(
            sum(pool.weight * waiting[pool.name] for pool in scenario.pools),
            waiting,
            used,
            1000 * float(np.quantile(waits_s, 0.99)),
            sum(used[pool.name] for pool in scenario.pools if pool.threads) / spare,
        )
