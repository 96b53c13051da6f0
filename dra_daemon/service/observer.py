"""Everything that follows a look: logs, totals, history and the status line."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from dra_daemon.config.wording import printable
from dra_daemon.control.look import Look
from dra_daemon.control.loop import Loop
from dra_daemon.events import Event
from dra_daemon.service import explanations, reports
from dra_daemon.service.history.format import Setting
from dra_daemon.service.history.recorder import Recorder
from dra_daemon.service.logs import Log
from dra_daemon.service.notify import Notifier
from dra_daemon.service.objectives import Objectives
from dra_daemon.service.protocol import Explanation, TimedEvent
from dra_daemon.service.tally import Tally
from dra_daemon.service.threads import Saver

RECENT_MOVES = 5
_MOVE_EVENTS = ("move", "idle_class", "split")
_STATUS_LINE_EVERY_S = 2.0
"""Each one wakes PID 1."""


class Observer:
    """For the loop's thread only."""

    def __init__(
        self,
        loop: Loop,
        log: Log,
        notifier: Notifier,
        saver: Saver,
        state_dir: Path | None,
        objectives: Objectives,
    ) -> None:
        self._objectives = objectives
        self._loop, self._log, self._notifier = loop, log, notifier
        self._recorder = Recorder(state_dir, saver, self.explanation) if state_dir else None
        self._recording: Recorder | None = None
        self._described: tuple[object, object, object] = (None, None, None)
        self._lacks: list[str] = []
        self._line = ""
        self._line_due_s = -math.inf
        self._line_stale = True
        self._last_moves: dict[tuple[object, object], TimedEvent] = {}
        self.tally = Tally(())
        self.looks = 0
        self.move_counts: Counter[str] = Counter()
        self.recent_moves: deque[TimedEvent] = deque(maxlen=RECENT_MOVES)

    def see(self, look: Look) -> None:
        self.looks += 1
        if not self.is_current():
            self._describe(look)
        self._tell(look.events, look)
        if self.tally.add(look) or (not self.tally.elapsed_s and self.tally.close_second()):
            self._tell(self._objectives.follow(self._loop, self.tally), look)
            self._log.sum_up()
            if self._recording:
                self._record_row(self._recording, look)
            if self._line_stale and self._notifier.enabled:
                self._send_status_line(look)

    def remember(self, event: Event, wall_time_s: float) -> None:
        timed = TimedEvent(wall_time_s, event)
        self._line_stale = True
        if self._recording:
            self._recording.add_event(timed)
        if event.name == "move":
            resource = str(event.fields["resource"])
            self.move_counts[resource] += 1
            self.recent_moves.append(timed)
            for side in ("from", "to"):
                self._last_moves[resource, event.fields[side]] = timed
        elif event.name == "idle_class":
            self._last_moves[event.name, event.fields["pool"]] = timed

    def is_current(self) -> bool:
        """False from a change of policy, overrides or host until the next look."""
        loop, (host, config, overrides) = self._loop, self._described
        return loop.host is host and loop.config is config and loop.overrides is overrides

    def explanation(self, with_curves: bool = True) -> Explanation:
        assert self._loop.last
        moves = {id(timed): timed for timed in self._last_moves.values()}.values()
        in_order = tuple(sorted(moves, key=lambda timed: timed.time_s))
        found = explanations.explanation(self._loop, self._loop.last, in_order, with_curves)
        return replace(found, objectives=self._objectives.reports())

    def flush(self) -> None:
        if self._recording and self._loop.last:
            if self.is_current():
                self._recording.add_final_explanation()
            self._recording.flush()

    def _tell(self, events: Iterable[Event], look: Look) -> None:
        for event in events:
            unlimited = event.name in _MOVE_EVENTS and self._loop.config.log_moves == "all"
            if self._log(event, limited=not unlimited) or event.level == "info":
                self.remember(event, look.sample.wall_time_s)

    def _record_row(self, recorder: Recorder, look: Look) -> None:
        weights, objectives = look.seen.weights, self._objectives.reports()
        if objectives:  # Costs are by the policy's weights, not by those that objectives moved.
            weights = np.array([pool.weight for pool in self._loop.status().pools])
        recorder.add_row(look, self.tally, weights, objectives)

    def _describe(self, look: Look) -> None:
        loop = self._loop
        self._described = (loop.host, loop.config, loop.overrides)
        self._line_stale, self._line_due_s = True, -math.inf
        known, self._lacks = (
            self._lacks,
            [*filter(None, (loop.host.observe_only, *loop.host.lacks))],
        )
        for lack in self._lacks:
            if lack not in known:
                self._log(Event("host_lacks", lack, level="warning"), limited=False)
        if look.pools != self.tally.pools:
            self.tally = Tally(look.pools, self.tally)
            self._last_moves = {
                key: timed for key, timed in self._last_moves.items() if key[1] in look.pools
            }
        if self._recording and not loop.config.history.enabled:
            self._recording.flush()
        self._recording = self._recorder if loop.config.history.enabled else None
        if self._recording:
            status, host = loop.status(), loop.host
            self._recording.limits = loop.config.history
            self._recording.describe(
                Setting(
                    look.pools,
                    len(host.cpus),
                    host.memory_bytes,
                    status.cpus_per_unit,
                    status.memory_block_bytes,
                    status.policy,
                    status.mode,
                    tuple(pool.name for pool in status.pools if not pool.exclusive),
                )
            )

    def _send_status_line(self, look: Look) -> None:
        now_s = time.monotonic()
        if now_s < self._line_due_s:
            return
        self._line_due_s = now_s + _STATUS_LINE_EVERY_S
        line = printable(reports.summary(self._loop.status(), look))
        if line == self._line or self._notifier.send(f"STATUS={line}"):
            self._line, self._line_stale = line, False
