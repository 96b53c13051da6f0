"""The daemon's running trial, and the report of its latest."""

from collections.abc import Callable, Mapping
from random import Random

from msgspec.structs import replace

from dra_daemon.control.loop import Loop
from dra_daemon.errors import DraError
from dra_daemon.events import Event
from dra_daemon.service.protocol import StartTrial, TrialReport
from dra_daemon.service.store import Store
from dra_daemon.service.text import format_duration
from dra_daemon.service.trial.blocks import COST, Trial
from dra_daemon.service.trial.wording import baseline, conclusion

_LOOKS_PER_BLOCK = 6


class Trials:
    """For the loop's thread. Nothing stored can start a trial, so a restart ends one."""

    def __init__(self, store: Store, log: Callable[[Event], object]) -> None:
        self._store, self._log = store, log
        self._started_wall_s = 0.0
        self.running: Trial | None = None
        self.latest = store.load_trial()
        if self.latest and self.latest.state == "running":
            self.latest = replace(self.latest, state="cancelled", cause="dra ended")

    def wants_dry_run(self, otherwise: bool) -> bool:
        trial = self.running
        return otherwise if trial is None else not trial.is_on and trial.against == "off"

    def wants_only_weights(self) -> bool:
        trial = self.running
        return trial is not None and not trial.is_on and trial.against == "weights"

    def start(self, request: StartTrial, loop: Loop, now_s: float, wall_time_s: float) -> Event:
        trial = Trial(request.duration_s, request.against, now_s, Random())
        if obstacle := self._obstacle(trial, loop):
            raise DraError(obstacle)
        self.running, self._started_wall_s = trial, wall_time_s
        self._keep(trial.report(wall_time_s))
        message = (
            f"started a trial of {format_duration(request.duration_s)}: dra is live or "
            f"{baseline(trial.against)} in blocks of {format_duration(trial.block_s)}"
        )
        return Event(
            "trial_started", message, {"duration_s": request.duration_s, "against": request.against}
        )

    def record(self, loop: Loop, latencies_s: Mapping[str, float]) -> None:
        if not (self.running and loop.last):
            return
        sample = loop.last.sample
        figures = {("latency_s", pool): seconds for pool, seconds in latencies_s.items()}
        figures[COST] = 0.0
        for row, pool in enumerate(loop.status().pools):
            if sample.measured[row]:
                stalled = sample.memory.waiting[row] if sample.memory else 0
                figures["busy", pool.name] = float(sample.cpu_busy[row])
                figures["waiting", pool.name] = waiting = float(sample.cpu_waiting[row] + stalled)
                figures[COST] += pool.weight * waiting
        self.running.record(figures, sample.time_s, sample.elapsed_s)

    def advance(self, now_s: float) -> bool:
        """Whether what the trial wants may have changed."""
        if not (self.running and self.running.advance(now_s)):
            return False
        self._keep(self.running.report(self._started_wall_s))
        return True

    def cancel(self, cause: str) -> bool:
        """Whether there was one to cancel."""
        if not self.running:
            return False
        report = self.running.report(self._started_wall_s)
        self._keep(replace(report, state="cancelled", cause=cause))
        return True

    def _keep(self, report: TrialReport) -> None:
        self.latest = report
        self._store.save_trial(report)
        if report.state != "running":
            self.running = None
            self._log(Event("trial_ended", conclusion(report), {"outcome": report.outcome or ""}))

    def _obstacle(self, trial: Trial, loop: Loop) -> str | None:
        config, status = loop.config, loop.status()
        written = [name for name, pool in config.pools.items() if not pool.dry_run]
        if self.running:
            return (
                "a trial is running; see it with `dra trial`, or end it with `dra trial --cancel`"
            )
        if status.mode in ("paused", "observing"):
            return f"dra is {status.mode}, so it would move nothing; see `dra status`"
        if not written:
            return "the policy has no running pool without a `dry_run: true` of its own"
        if trial.against == "weights" and not all(map(config.shares, written)):
            return "`--against weights` needs every pool to share CPUs; leave that option out"
        if config.interval * _LOOKS_PER_BLOCK > trial.block_s:
            return "the policy's `interval` is too long for so short a trial; give it more time"
        return None
