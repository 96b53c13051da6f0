"""Which events are repeats, to be left out of the log and summed up once a minute."""

from collections import Counter, defaultdict
from typing import TypeAlias

from dra_daemon.events import Event

WINDOW_S = 60.0
MOST_PER_SUBJECT = 3
MOST_PER_EVENT = 50
"""Short-lived units have a new name each time, and so would never count as repeats."""
_SUBJECT_FIELDS = ("pool", "unit", "subject", "path", "reading", "resource")
_MOST_NAMED = 6

_Topic: TypeAlias = tuple[str, str]
"""An event's name and its subject."""


class Repeats:
    def __init__(self) -> None:
        self._started_s = 0.0
        self._shown: Counter[_Topic | str] = Counter()
        self._dropped: Counter[_Topic] = Counter()
        self._dropped_before: Counter[_Topic] = Counter()
        self._details: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def admit(self, event: Event, now_s: float) -> int | None:
        """None to drop a repeat; otherwise how many like it the previous window dropped."""
        if not self._shown:
            self._started_s = now_s
        fields = event.fields
        subject = next((str(fields[key]) for key in _SUBJECT_FIELDS if key in fields), "")
        topic = event.name, subject
        if self._shown[topic] < MOST_PER_SUBJECT and self._shown[event.name] < MOST_PER_EVENT:
            self._shown.update((topic, event.name))
            return self._dropped_before.pop(topic, 0)
        self._dropped[topic] += 1
        if "from" in fields:
            subject = f"{subject} from {fields['from']} to {fields['to']}"
        self._details[event.name][subject] += 1
        return None

    def is_due(self, now_s: float) -> bool:
        return bool(self._shown) and now_s - self._started_s >= WINDOW_S

    def close_window(self) -> Event | None:
        """One line for all that was dropped, if anything was."""
        details, self._details = self._details, defaultdict(Counter)
        self._dropped_before, self._dropped = self._dropped, Counter()
        self._shown.clear()
        if not details:
            return None
        listed = "; ".join(_summed_up(name, subjects) for name, subjects in details.items())
        fields = {"count": self._dropped_before.total(), "moves": details["move"].total()}
        return Event("left_out", f"left out of the log in the last minute: {listed}", fields)


def _summed_up(name: str, subjects: Counter[str]) -> str:
    parts = [f"{count} {about}" for about, count in subjects.most_common(_MOST_NAMED) if about]
    parts += ["..."] * (len(subjects) > _MOST_NAMED)
    return f"{subjects.total()} x {name}" + (f" ({', '.join(parts)})" if parts else "")
