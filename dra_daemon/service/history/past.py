"""What dra thought at a past moment, for `dra explain --at`."""

import datetime
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from dra_daemon.config.wording import quoted
from dra_daemon.errors import DraError
from dra_daemon.service.history.reader import read_history
from dra_daemon.service.history.recorder import CHUNK_S
from dra_daemon.service.protocol import Explanation
from dra_daemon.service.text import format_clock
from dra_daemon.service.verdicts import MOST_MOVES, involves

_LOOK_BACK_S = 3600
_FARTHEST_SNAPSHOT_S = 300


def parse_moment(text: str, now: datetime.datetime | None = None) -> float:
    """Wall time. A time of day is local, and means the last time that the clock showed it."""
    now, text = now or datetime.datetime.now(), text.strip()
    with suppress(ValueError):
        if ":" in text:
            padded = "0" + text if text.index(":") == 1 else text
            moment = datetime.datetime.combine(now.date(), datetime.time.fromisoformat(padded))
            if moment.timestamp() > now.timestamp():
                moment -= datetime.timedelta(days=1)
            return moment.timestamp()
    with suppress(ValueError, OverflowError):
        return datetime.datetime.fromisoformat(text).timestamp()
    raise ValueError(f"{quoted(text)} is not a time. Write 03:07 or '2026-05-04 03:07'.")


def explanation_at(state_dir: Path, moment_s: float, pool: str | None = None) -> Explanation:
    """The nearest valuations, with the first moves of that minute or else the last ones before."""
    recording = read_history(state_dir, moment_s - _LOOK_BACK_S, moment_s + _FARTHEST_SNAPSHOT_S)
    nearest = min(recording.explanations, key=lambda one: abs(one.time_s - moment_s), default=None)
    if nearest is None or abs(nearest.time_s - moment_s) > _FARTHEST_SNAPSHOT_S:
        raise DraError(
            f"dra was not recording at {format_clock(moment_s, with_date=True)}; "
            f"try {format_clock(recording.time_s[-1], with_date=True)}"
        )
    events = [timed for timed in recording.events if involves(timed, pool)]
    before = [timed for timed in events if timed.time_s < moment_s]
    during = [timed for timed in events if 0 <= timed.time_s - moment_s < CHUNK_S]
    return replace(nearest, moves=tuple((before + during[: MOST_MOVES - 1])[-MOST_MOVES:]))
