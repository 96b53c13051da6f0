"""The policy file as typed values. The descriptions reach editors through the JSON Schema."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, field
from msgspec.structs import replace

from dra_daemon.config.directories import DEFAULT_RUNTIME_DIR, DEFAULT_STATE_DIR
from dra_daemon.config.frl import FrlSettings
from dra_daemon.config.section import Section
from dra_daemon.config.simulation import Simulation, Workload
from dra_daemon.config.values import (
    MINUTES_PER_DAY,
    Bytes,
    CpuAmount,
    CpuIds,
    Days,
    MemoryAmount,
    Seconds,
    TimeOfDay,
)
from dra_daemon.errors import PolicyKeyError
from dra_daemon.units import MIB

OTHER = "other"
"""The pool of everything that the policy does not list."""
MAX_POOLS = 1024
WEIGHT_WITH_OBJECTIVE = 10.0
"""The default for a pool with `latency`, as only a heavier pool can have a fence to shield it."""
LOOPBACK = "127.0.0.1"


def _doc(text: str) -> Meta:
    return Meta(description=text)


_Weight = Annotated[
    float, Meta(gt=0, le=1e9), _doc("What one waiting task costs per second, relative to others.")
]
_CpuCost = Annotated[
    float, Meta(ge=0, le=1e9), _doc("The cost of moving one CPU into or out of a pool.")
]
_MemoryCost = Annotated[
    float, Meta(ge=0, le=1e9), _doc("The cost of moving one block into or out of a pool.")
]
_MinCpus = Annotated[
    CpuAmount, _doc("CPUs always kept clear of lighter pools: a number, or a percentage.")
]
_MaxCpus = Annotated[
    CpuAmount, Meta(gt=0), _doc("The most CPUs that it may run on: a number, or a percentage.")
]
_MinMemory = Annotated[MemoryAmount, _doc("The lowest memory limit, or a percentage.")]
_MaxMemory = Annotated[MemoryAmount, Meta(gt=0), _doc("The highest memory limit, or a percentage.")]
_Name = Annotated[str, Meta(max_length=255)]


class CpuLimits(Section, frozen=True):
    min: _MinCpus = CpuAmount(0)
    max: _MaxCpus | None = None


class MemoryLimits(Section, frozen=True):
    min: _MinMemory = MemoryAmount(0)
    max: _MaxMemory | None = None


class TransferCost(Section, frozen=True):
    cpu: _CpuCost = 0.1
    memory: _MemoryCost = 0.1


class PoolTransferCost(Section, frozen=True):
    cpu: _CpuCost | None = None
    memory: _MemoryCost | None = None


class Reserve(Section, frozen=True):
    cpus: Annotated[CpuAmount, _doc("The fewest CPUs that exclusive pools leave.")] = CpuAmount(1)
    memory: Annotated[MemoryAmount, _doc("Memory that no listed pool is given.")] = MemoryAmount(
        512 * MIB
    )
    cpu_ids: Annotated[CpuIds, _doc("CPUs that no listed pool is ever given.")] = CpuIds()


def _can_fetch(url: str) -> bool:
    try:
        address = urlsplit(url)
        reachable = bool(address.hostname) and address.port != 0 and address.username is None
    except ValueError:
        return False
    return reachable and address.scheme in ("http", "https") and " " not in url


class Source(Section, frozen=True):
    """Where an application publishes a figure: a file or a URL."""

    file: Annotated[Path | None, _doc("A file that holds the figure.")] = None
    url: Annotated[str | None, _doc("An HTTP address that serves the figure.")] = None
    metric: Annotated[str | None, _doc("The Prometheus metric to read there.")] = None
    max_age: Annotated[Seconds, Meta(gt=0), _doc("Older readings are ignored.")] = Seconds(10)

    def __post_init__(self) -> None:
        if (self.file is None) == (self.url is None):
            raise ValueError("needs one source. Give either `file` or `url`.")
        if self.url is not None and not _can_fetch(self.url):
            problem = (
                "not a plain HTTP address. Write http://HOST:PORT/PATH, with no user or space."
            )
            raise PolicyKeyError(("url",), problem)


class Backlog(Source, frozen=True):
    """An application's queue length."""


class Latency(Source, frozen=True, kw_only=True):
    """An objective: this quantile of the requests takes less than `under`."""

    under: Annotated[Seconds, Meta(gt=0), _doc("The latency to stay below, such as 50ms.")]
    quantile: Annotated[float, Meta(gt=0, lt=1), _doc("The share of requests that must.")] = 0.99


class History(Section, frozen=True):
    enabled: Annotated[bool, _doc("Record demand and allocations.")] = True
    keep: Annotated[Seconds, Meta(ge=60), _doc("Older history is deleted.")] = Seconds(7 * 86400)
    max_size: Annotated[Bytes, Meta(ge=MIB), _doc("The most disk space it takes.")] = Bytes(
        256 * MIB
    )


class Metrics(Section, frozen=True):
    textfile: Annotated[Path | None, _doc("A file for node_exporter's textfile collector.")] = None
    port: Annotated[int | None, Meta(ge=1, le=65535), _doc("A port to serve them on.")] = None
    address: Annotated[str, _doc("The IP address of that port.")] = LOOPBACK

    def __post_init__(self) -> None:
        try:
            ip_address(self.address)
        except ValueError:
            problem = "not an IP address. Write one of this host's, or 0.0.0.0, without the port."
            raise PolicyKeyError(("address",), problem) from None
        if self.address != LOOPBACK and not self.port:
            raise PolicyKeyError(("address",), "nothing is served without a port. Add `port`.")


class ScheduledCpus(Section, frozen=True):
    min: _MinCpus | None = None
    max: _MaxCpus | None = None


class ScheduledMemory(Section, frozen=True):
    min: _MinMemory | None = None
    max: _MaxMemory | None = None


class Rule(Section, frozen=True):
    """A weekly window, and what differs during it."""

    days: Annotated[Days, _doc("The days on which the window opens.")] = Days(range(7))
    start: Annotated[TimeOfDay, _doc("When it opens.")] = field(default=TimeOfDay(0), name="from")
    end: Annotated[TimeOfDay, _doc("When it closes; if before `from`, on the next day.")] = field(
        default=TimeOfDay(MINUTES_PER_DAY), name="to"
    )
    weight: _Weight | None = None
    cpus: Annotated[ScheduledCpus, _doc("CPU limits in the window.")] = ScheduledCpus()
    memory: Annotated[ScheduledMemory, _doc("Memory limits in the window.")] = ScheduledMemory()

    def __post_init__(self) -> None:
        if self.start == MINUTES_PER_DAY:
            raise PolicyKeyError(("from",), "24:00 ends a day. Write 00:00 and name the next day.")
        if self.start == self.end:
            raise ValueError("`from` equals `to`. For whole days, leave both out.")
        if (self.weight, self.cpus, self.memory) == (None, ScheduledCpus(), ScheduledMemory()):
            raise ValueError("changes nothing. Add `weight`, `cpus` or `memory`.")


class Pool(Section, frozen=True):
    unit: Annotated[_Name | None, _doc("A systemd slice, service or scope. `*` matches many.")] = (
        None
    )
    cgroup: Annotated[str | None, _doc("A cgroup's path below the mount point.")] = None
    pset: Annotated[_Name | None, _doc("A Solaris processor set.")] = None
    zone: Annotated[_Name | None, _doc("The Solaris zone whose memory is capped.")] = None
    project: Annotated[_Name | None, _doc("The Solaris project whose memory is capped.")] = None
    weight: _Weight = 1.0
    cpus: Annotated[CpuLimits | None, _doc("CPU limits, or `off`.")] = CpuLimits()
    """None stands for `cpus: off`."""
    exclusive: Annotated[bool | None, _doc("It runs on CPUs of its own, and on no others.")] = None
    """None follows the policy's own `exclusive`."""
    memory: Annotated[MemoryLimits | None, _doc("Memory is managed only if this is set.")] = None
    optional: Annotated[bool, _doc("The target may be missing from this host.")] = False
    dry_run: Annotated[bool, _doc("Log this pool's moves, but never write to it.")] = False
    numa_nodes: Annotated[
        tuple[Annotated[int, Meta(ge=0)], ...], _doc("Take CPUs only from these NUMA nodes.")
    ] = ()
    transfer_cost: Annotated[PoolTransferCost, _doc("This pool's own costs.")] = PoolTransferCost()
    min_hold: Annotated[Seconds, _doc("How long it keeps what it has gained.")] = Seconds(0)
    backlog: Annotated[Backlog | None, _doc("The application's own queue length.")] = None
    latency: Annotated[Latency | None, _doc("An objective, which adjusts the weight.")] = None
    schedule: Annotated[
        tuple[Rule, ...], Meta(max_length=32), _doc("Weights and limits by weekday and time.")
    ] = ()
    workload: Annotated[Workload | None, _doc("The pool's work in a simulation.")] = None


class Config(Section, frozen=True):
    pools: Annotated[
        dict[Annotated[str, Meta(max_length=128)], Pool],
        Meta(min_length=1, max_length=MAX_POOLS),
        _doc("The pools, by name."),
    ]
    backend: Annotated[
        str,
        Meta(examples=["auto", "systemd", "cgroup2", "cgroup1", "solaris", "simulated"]),
        _doc("How dra reaches the pools; `auto` follows their targets."),
    ] = "auto"
    policy: Annotated[
        Literal["dra", "frl", "reactive", "static"], _doc("The rule that decides the moves.")
    ] = "dra"
    exclusive: Annotated[bool, _doc("Give each pool CPUs of its own, instead of sharing.")] = False
    learning: Annotated[bool, _doc("Keep learning from what the pools do.")] = True
    dry_run: Annotated[bool, _doc("Log the moves, but write to no pool.")] = False
    interval: Annotated[
        Seconds, Meta(ge=0.01, le=3600), _doc("The longest time between two looks.")
    ] = Seconds(1)
    transfer_cost: Annotated[TransferCost, _doc("What a move must be worth.")] = TransferCost()
    reserve: Annotated[Reserve, _doc("What is kept for everything unlisted.")] = Reserve()
    state_dir: Annotated[Path, _doc("Holds models, history and the undo record.")] = (
        DEFAULT_STATE_DIR
    )
    runtime_dir: Annotated[Path, _doc("Holds the control socket.")] = DEFAULT_RUNTIME_DIR
    memory_block: Annotated[
        Bytes | None, Meta(ge=MIB), _doc("The unit in which memory moves; scaled to the host.")
    ] = None
    cpu_unit: Annotated[
        Literal["core", "thread"], _doc("Move whole cores, or single hardware threads.")
    ] = "core"
    on_exit: Annotated[
        Literal["restore", "hold"],
        _doc("Whether a stop undoes CPU lists and weights, or keeps them."),
    ] = "restore"
    on_exhaustion: Annotated[
        Literal["raise", "hold"], _doc("Whether a memory limit rises when no pool can give.")
    ] = "raise"
    max_writes_per_second: Annotated[float, Meta(gt=0), _doc("Bounds writes to the host.")] = 100.0
    log_moves: Annotated[
        Literal["some", "all"], _doc("Log a few moves a minute and sum up the rest, or log all.")
    ] = "some"
    timezone: Annotated[str | None, _doc("The zone of the schedules; the host's if unset.")] = None
    frl: Annotated[FrlSettings, _doc("Settings of the paper's policy.")] = FrlSettings()
    history: Annotated[History, _doc("The record that reports and replays use.")] = History()
    metrics: Annotated[Metrics, _doc("Prometheus metrics; off unless set.")] = Metrics()
    simulation: Annotated[Simulation | None, _doc("Makes the file a scenario.")] = None

    def pool(self, name: str) -> Pool:
        """A listed pool, or `other`."""
        if name != OTHER:
            return self.pools[name]
        pool = self.pools.get(OTHER, Pool())
        return (
            replace(pool, cpus=CpuLimits(self.reserve.cpus)) if pool.cpus == CpuLimits() else pool
        )

    def is_exclusive(self, name: str) -> bool:
        """Nobody else runs on its CPUs, and it runs on no others."""
        pool = self.pool(name)
        if self.policy != "dra" or pool.pset:
            return True
        return self.exclusive if pool.exclusive is None else pool.exclusive

    def shares(self, name: str) -> bool:
        """It has a kernel weight, and perhaps a fence, instead of CPUs of its own."""
        return self.pool(name).cpus is not None and not self.is_exclusive(name)

    def writes_to(self, name: str) -> bool:
        if name == OTHER and name not in self.pools:
            # Unlisted units are confined only to keep them off an exclusive pool's CPUs.
            return any(
                pool.cpus and self.is_exclusive(key) and self.writes_to(key)
                for key, pool in self.pools.items()
            )
        return not (self.dry_run or self.pools[name].dry_run)
