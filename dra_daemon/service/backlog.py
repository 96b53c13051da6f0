"""Queue lengths that applications publish."""

from collections.abc import Callable

from dra_daemon.config.schema import Backlog
from dra_daemon.events import Event
from dra_daemon.service.sources import Sources, only_number, read_source

MAX_QUEUE_LENGTH = 1e9


class Backlogs(Sources[Backlog, float]):
    def __init__(self, log: Callable[[Event], object]) -> None:
        super().__init__("backlog", lambda: read_queue_length, log)


def read_queue_length(source: Backlog) -> tuple[float, float]:
    """The length and its age in seconds."""
    content, age_s = read_source(source)
    if source.metric:
        from dra_daemon.service.scrape import sum_series

        length = sum_series(content, source.metric)
    else:
        length = only_number(content)
    if not 0 <= length <= MAX_QUEUE_LENGTH:
        raise ValueError(f"a queue length must be from 0 to {MAX_QUEUE_LENGTH:,.0f}")
    return length, age_s
