"""The promise that a pool with work gets half its weight's share of the CPUs over any 10 s."""

_OWED = 0.8
"""Of its share. The kernel's weights deliver a little more, so a debt is slowly repaid."""
_PATIENCE_S = 1.2
"""Seconds' worth of its share that a pool may be behind before it is shielded. One more look's
worth can be lost before the writes land, which leaves 10 × 0.8 − 1.2 − 1 = 5.8 s in ten."""
_MOST_DEBT_S = 2.0
"""So that a pool which cannot use its share, such as under a quota, is not shielded for ever."""
_HAS_WORK_TASKS = 0.7
"""One task that can always run, less the error of measuring it."""
WATCH_GAP_S = 1.0
"""The longest that a pool is held back without a look."""


def debt_after(debt_s: float, share: float, busy: float, waiting: float, elapsed_s: float) -> float:
    """How far a pool is behind, in seconds of its share, or of as much as it has tasks for."""
    if busy + waiting < _HAS_WORK_TASKS:
        return max(debt_s - elapsed_s, 0.0)
    unpaid = _OWED - busy / min(share, busy + waiting)
    return min(max(debt_s + elapsed_s * unpaid, 0.0), _MOST_DEBT_S)


def is_starved(debt_s: float, was_starved: bool) -> bool:
    return debt_s > (0.0 if was_starved else _PATIENCE_S)
