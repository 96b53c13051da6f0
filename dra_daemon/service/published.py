"""What applications say about themselves: their queue lengths and their latencies."""

from collections.abc import Callable

from dra_daemon.config.schema import Config
from dra_daemon.events import Event
from dra_daemon.service.backlog import Backlogs
from dra_daemon.service.latency import LatencyReader
from dra_daemon.service.objectives import Objectives
from dra_daemon.service.sources import Sources


class Published:
    def __init__(self, log: Callable[[Event], object]) -> None:
        self.backlogs = Backlogs(log)
        self._latencies = Sources("latency", LatencyReader, log)
        self.objectives = Objectives(self._latencies)

    def configure(self, config: Config) -> None:
        self.backlogs.configure(config)
        self._latencies.configure(config)

    def problems(self, pool: str) -> tuple[str | None, ...]:
        return self.backlogs.problems.get(pool), self._latencies.problems.get(pool)

    def close(self) -> None:
        self.backlogs.close()
        self._latencies.close()
