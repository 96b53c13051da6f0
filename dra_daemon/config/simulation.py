"""The keys that turn a policy file into a scenario. Real backends ignore them."""

from pathlib import Path

from dra_daemon.config.section import Section
from dra_daemon.config.values import Bytes, Seconds


class Simulation(Section, frozen=True):
    cpus: int
    memory: Bytes | None = None
    trace: Path | None = None
    warmup: Seconds = Seconds(0)


class Workload(Section, frozen=True):
    job: Seconds = Seconds(0.1)
    threads: int = 64
