"""The policy file as typed values."""

from pathlib import Path
from typing import Literal

from dra_daemon.config.frl import FrlSettings
from dra_daemon.config.section import Section
from dra_daemon.config.simulation import Simulation, Workload
from dra_daemon.config.values import Bytes, CpuAmount, CpuIds, MemoryAmount, Seconds
from dra_daemon.units import MIB

OTHER = "other"
"""The pool of everything that the policy does not list."""


class CpuLimits(Section, frozen=True):
    min: CpuAmount = CpuAmount(1)
    max: CpuAmount | None = None


class MemoryLimits(Section, frozen=True):
    min: MemoryAmount = MemoryAmount(0)
    max: MemoryAmount | None = None


class TransferCost(Section, frozen=True):
    cpu: float = 0.1
    memory: float = 0.1


class PoolTransferCost(Section, frozen=True):
    cpu: float | None = None
    memory: float | None = None


class Reserve(Section, frozen=True):
    cpus: CpuAmount = CpuAmount(1)
    memory: MemoryAmount = MemoryAmount(512 * MIB)
    cpu_ids: CpuIds = CpuIds()


class Backlog(Section, frozen=True):
    """Where an application publishes its queue length: a file, or a URL and a metric."""

    file: Path | None = None
    url: str | None = None
    metric: str | None = None
    max_age: Seconds = Seconds(10)


class History(Section, frozen=True):
    enabled: bool = True
    keep: Seconds = Seconds(7 * 86400)
    max_size: Bytes = Bytes(256 * MIB)


class Metrics(Section, frozen=True):
    textfile: Path | None = None
    port: int | None = None


class Pool(Section, frozen=True):
    unit: str | None = None
    cgroup: str | None = None
    pset: str | None = None
    zone: str | None = None
    project: str | None = None
    weight: float = 1.0
    cpus: CpuLimits | None = CpuLimits()
    """None stands for `cpus: off`."""
    memory: MemoryLimits | None = None
    optional: bool = False
    dry_run: bool = False
    numa_nodes: tuple[int, ...] = ()
    transfer_cost: PoolTransferCost = PoolTransferCost()
    min_hold: Seconds = Seconds(0)
    backlog: Backlog | None = None
    workload: Workload | None = None


class Config(Section, frozen=True):
    pools: dict[str, Pool]
    backend: str = "auto"
    policy: Literal["dra", "frl", "reactive", "static"] = "dra"
    learning: bool = True
    dry_run: bool = False
    interval: Seconds = Seconds(1)
    transfer_cost: TransferCost = TransferCost()
    reserve: Reserve = Reserve()
    state_dir: Path = Path("/var/lib/dra")
    runtime_dir: Path = Path("/run/dra")
    memory_block: Bytes | None = None
    cpu_unit: Literal["core", "thread"] = "core"
    on_exit: Literal["restore", "hold"] = "restore"
    on_exhaustion: Literal["raise", "hold"] = "raise"
    max_writes_per_second: float = 100.0
    frl: FrlSettings = FrlSettings()
    history: History = History()
    metrics: Metrics = Metrics()
    simulation: Simulation | None = None

    def pool(self, name: str) -> Pool:
        """A listed pool, or `other`."""
        if name == OTHER and name not in self.pools:
            return Pool(cpus=CpuLimits(min=self.reserve.cpus))
        return self.pools[name]

    def writes_to(self, name: str) -> bool:
        if name == OTHER and name not in self.pools:
            # Unlisted units are confined only to keep them off some pool's CPUs.
            return any(self.writes_to(key) and pool.cpus for key, pool in self.pools.items())
        return not (self.dry_run or self.pools[name].dry_run)
