"""The keys that turn a policy file into a scenario. Real backends ignore them."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from dra_daemon.config.section import Section
from dra_daemon.config.slots import SlotJobs
from dra_daemon.config.values import Bytes, Seconds
from dra_daemon.units import MIB

MAX_CPUS = 8192
STEP_S = 0.1


class Simulation(Section, frozen=True):
    cpus: Annotated[int, Meta(ge=1, le=MAX_CPUS, description="Logical CPUs of the host.")]
    memory: Annotated[
        Bytes | None, Meta(description="Memory of the host. Without it only CPUs are simulated.")
    ] = None
    trace: Annotated[
        Path | None, Meta(description="A CSV file with the columns time, pool, cpu and memory.")
    ] = None
    duration: Annotated[
        Seconds | None, Meta(description="When the run ends. A trace ends at its last time.")
    ] = None
    warmup: Annotated[Seconds, Meta(description="Time that is run but not scored.")] = Seconds(0)
    threads_per_core: Annotated[int, Meta(ge=1, le=8, description="2 or more for SMT.")] = 1
    whole_jobs: Annotated[
        bool, Meta(description="Each job runs on one CPU at a time. Closer to a kernel; slower.")
    ] = False
    move_delay: Annotated[Seconds, Meta(description="How late every move lands.")] = Seconds(0)
    cold_cache: Annotated[
        Seconds, Meta(description="CPU time that a moved CPU loses, up to 100ms.")
    ] = Seconds(0)
    speed: Annotated[
        float,
        Meta(ge=0, description="Virtual seconds per real second in `dra run`; 0 for full speed."),
    ] = 0.0
    disk_rate: Annotated[
        Bytes, Meta(ge=1, description="Bytes a second at which one task reads evicted cache back.")
    ] = Bytes(256 * MIB)
    reclaim_rate: Annotated[
        Bytes, Meta(ge=1, description="Bytes a second at which one pool's cache can be freed.")
    ] = Bytes(512 * MIB)
    shown_stall: Annotated[
        float, Meta(gt=0, le=1, description="The share of stall on cache that the kernel reports.")
    ] = 1.0
    noise: Annotated[
        float, Meta(ge=0, le=1, description="The relative error of each CPU sample, such as 0.02.")
    ] = 0.0

    def __post_init__(self) -> None:
        if self.cpus % self.threads_per_core:
            raise ValueError("cpus must be a multiple of threads_per_core")
        if self.cold_cache > STEP_S:
            raise ValueError("cold_cache must be 100ms or less")


class Workload(Section, frozen=True):
    job: Annotated[Seconds, Meta(description="CPU time of one job.")] = Seconds(0.1)
    threads: Annotated[
        int, Meta(ge=1, description="Jobs beyond this many queue where no kernel sees them.")
    ] = 64
    usable_cpus: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="The most CPUs it can keep busy.")
    ] = None
    slots: Annotated[
        SlotJobs | None, Meta(description="The paper's jobs, in place of a trace.")
    ] = None
    cache_ratio: Annotated[
        float, Meta(ge=0, le=1, description="The share of its memory that is files it rereads.")
    ] = 0.0
    reuse: Annotated[
        Seconds, Meta(gt=0, description="The time in which it reads as much as those files hold.")
    ] = Seconds(10)
    skew: Annotated[
        float, Meta(ge=0, lt=1, description="0 if it reads them evenly; more if a part is hotter.")
    ] = 0.0
    stream_rate: Annotated[
        Bytes, Meta(description="Bytes a second that it reads once and never again.")
    ] = Bytes(0)
    memory_tasks: Annotated[int, Meta(ge=1, description="Tasks that can stall on memory.")] = 4
    piles_up: Annotated[
        bool, Meta(description="Unserved work queues. If false, `cpu` is threads that never rest.")
    ] = True

    def __post_init__(self) -> None:
        if self.job <= 0:
            raise ValueError("job must be longer than 0, such as 50ms")
