"""Each pool's arrivals, backlog and job length, none of which a kernel shows.

Work is conserved: arrivals = busy CPUs + job length × the queue's growth. So once the job length
is known, arrivals can be read off even while a pool is saturated.
"""

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.policies.dra.cpu_detectors import EXACT, STEP_S
from dra_daemon.policies.dra.cpu_forecast import Forecast
from dra_daemon.policies.dra.cpu_jobs import FirstQueues
from dra_daemon.policies.dra.cpu_queues import Reading
from dra_daemon.policies.fuzzy import triangles

PRIOR_JOB_S = 0.04
"""On the short side: too long a guess turns every small queue into a large backlog."""
SHORTEST_JOB_S, LONGEST_JOB_S = 0.002, 30.0
MOST_JOB_EVIDENCE = 250.0
LEAST_NOISE = 0.04
_PRIOR_NOISE = 0.85
_NOISE_MEMORY_LOOKS = 80

_EAGER_LOOKS = 600.0
_FITTED_JOB_EVIDENCE = 5.0

# One rule for each size of surprise, from far below to far above, says what share of it lasts.
_PRIOR_LASTING = np.array([0.9, 0.3, 0.09, 0.02, 0.09, 0.3, 0.9])
SIZES = len(_PRIOR_LASTING)
_PRIOR_EVIDENCE = 7.0
MOST_EVIDENCE = 1300.0
_LEAST_LASTING = 0.015


class Step(Struct, frozen=True):
    """What one look taught, kept until there are enough to learn from together."""

    expected: Floats
    surprise: Floats
    """Arrivals less `expected`."""
    deviation: Floats
    """`surprise` over one step, in units of `scale(expected)`."""
    size: Floats
    """Its place among the rules, the middle one being 0."""
    span_s: Floats
    guessed: Flags
    misleading: Flags
    """Unmeasured, or not made of jobs."""
    gaps: Floats
    shift: Floats
    """Both are the forecast's, from before this look."""

    @property
    def arrivals(self) -> Floats:
        return self.expected + self.surprise

    def missed_by(self) -> tuple[Floats, Floats]:
        """The forecast, and its error in the units of `deviation`."""
        forecast = np.maximum(self.expected + self.shift, 0.0)
        error = (self.arrivals - forecast) * np.sqrt(self.span_s / STEP_S)
        return forecast, error / scale(forecast)


def scale(level: Floats) -> Floats:
    """Random arrivals vary with the root of their rate."""
    return np.sqrt(level + 1.0)


class Demand:
    def __init__(self, pools: int, units: int, learning: bool) -> None:
        self.level = np.zeros(pools)
        """The CPUs' worth of work expected to arrive."""
        self.forecast = Forecast(pools)
        self.backlog_s = np.zeros(pools)
        self.hidden_s = np.zeros(pools)
        """How long part of the backlog has been out of sight."""
        self.job_s = np.full(pools, PRIOR_JOB_S)
        self.job_evidence = np.zeros(pools)
        self.noise = np.full(pools, _PRIOR_NOISE)
        self.evidence = np.zeros((pools, SIZES))
        self.lasted = np.zeros((pools, SIZES))
        """Each rule's weighted sum of the shares that lasted."""
        self._most_level, self._learning = 4.0 * units, learning
        # The level is use + job_s × growth. Kept apart, they stay right when job_s changes.
        self._use, self._growth = np.zeros(pools), np.zeros(pools)
        self._queue, self._drift = np.zeros(pools), np.zeros(pools)
        self._spread = scale(self.level)
        self._job_before = self.job_s, self.job_evidence
        self._service, self._served_s = np.zeros(pools), np.zeros(pools)
        self._eager_looks = np.full(pools, _EAGER_LOOKS)
        self._first_queues = FirstQueues(pools)
        self._looks = 0
        self._was_short, self._any_hidden = True, False
        self._cells = np.arange(pools * SIZES, dtype=np.float64)
        self._middles = self._cells[SIZES // 2 :: SIZES].copy()
        self.refresh()

    def follow(self, now: Reading, held: Counts, elapsed_s: float, unknown: Flags) -> Step:
        if not self._looks:
            self._use, self._spread = now.busy, scale(now.busy)
        self._looks += 1
        is_short = elapsed_s < 2.5 * STEP_S
        growth = (now.queue - self._queue) / now.span_s
        hiding = bool(np.count_nonzero(now.hiding))
        obscured = now.hiding | (self.hidden_s > 0.0) if hiding or self._any_hidden else None
        spread = self._spread
        if hiding:
            # The first look at a full thread pool passes for a whole queue, until it is repeated.
            misread = now.hiding & (now.change < EXACT)
            self.job_s = np.where(misread, self._job_before[0], self.job_s)
            self.job_evidence = np.where(misread, self._job_before[1], self.job_evidence)
        self._job_before = self.job_s, self.job_evidence
        if self._learning and is_short and self._was_short and self._wants_job_evidence(now):
            useless = now.standing | unknown | (now.change < EXACT)
            useless = useless if obscured is None else useless | obscured
            self._learn_job(now, growth, held, spread, (self._queue > 0.0) > useless)
            self._fit_job(now, growth, (now.queue > 0.0) > useless)
        expected = self._use + self.job_s * self._growth
        surprise = now.busy + self.job_s * growth - expected
        visible_s, guessed = self.job_s * now.queue, unknown
        revealed_s = least_level = None
        if obscured is None:
            self.backlog_s = visible_s
        else:
            guessed = unknown | (self.hidden_s > 0.0)
            revealed_s = self.hidden_s * ~now.hiding
            least_level = self._work_seen_since_hidden(now, visible_s)
            surprise = self._track_hidden(now, expected, surprise, visible_s, spread)
            growth[obscured] = 0.0
        self._queue, self._was_short, self._any_hidden = now.queue, is_short, hiding

        deviation = surprise / spread
        steps = now.span_s / STEP_S if abs(elapsed_s - STEP_S) > 0.1 * STEP_S else None
        if steps is not None:
            deviation *= np.sqrt(steps)
        # A surprise counts for more when those before it went the same way.
        score = deviation / self.noise
        run = score + self._drift
        self._drift = 0.73 * self._drift + 0.8 * _within(score, 4.0)
        size = _within(run / (1.75 + 0.25 * np.abs(run)), SIZES // 2)
        # Triangular categories make the rulebase an interpolation between its rules.
        lasting = np.interp(self._middles + size, self._cells, self._lasting)
        if revealed_s is not None:
            # This surprise is the mean of many steps, and corrects guesses rather than sightings.
            steps = (now.span_s + 3.0 * revealed_s) / STEP_S
        if steps is not None:
            lasting *= steps / (lasting * (steps - 1.0) + 1.0)

        if self._looks < 10:
            # The first looks are all there is to go by.
            lasting = np.maximum(lasting, 1.0 / self._looks)

        level = np.minimum(expected + lasting * surprise, self._most_level)
        if least_level is not None:
            level = np.where(least_level > 0.0, np.maximum(level, least_level), level)
        self._growth += lasting * (growth - self._growth)
        self._use = level - self.job_s * self._growth
        self.level = np.maximum(level, 0.0)
        self._spread = scale(self.level)
        misleading, foreseen = unknown | now.standing, (self.forecast.gaps, self.forecast.shift)
        self.forecast.follow(self.level, elapsed_s)
        return Step(expected, surprise, deviation, size, now.span_s, guessed, misleading, *foreseen)

    def _wants_job_evidence(self, now: Reading) -> bool:
        """Past a pool's first queues, one look in five is enough to follow its job length."""
        if self._looks % 5 == 0:
            return bool(np.count_nonzero(self._queue))
        eager = np.minimum(self._queue + now.queue, self._eager_looks) > 0.0
        if not np.count_nonzero(eager):
            return False
        self._eager_looks -= eager
        return True

    def _learn_job(
        self, now: Reading, growth: Floats, held: Counts, spread: Floats, rows: Flags
    ) -> None:
        """Arrivals do not depend on the CPUs given. Seek the job length for which that is so.

        If arrivals seem to rise whenever a backlog is being drained, jobs are longer than thought.
        """
        expected = self._use + self.job_s * self._growth
        surprise = now.busy + self.job_s * growth - expected
        offered = expected + self.job_s * self._queue / now.span_s
        service = np.minimum(offered, held) - self._use
        # Steady service counts for half, as it also picks up any error in the level.
        extra = (service - 0.5 * self._service) * rows
        self._service = (0.7 * self._service + 0.3 * service) * rows
        noise = self.noise * spread + 0.1
        weight = extra / (extra * extra + 3.5 * noise * noise)
        # A change of load must not pass for evidence.
        error = weight * _within(surprise, np.abs(extra) + 8.0 * noise)
        # While the length is far too short, looks count for little, so that it keeps moving.
        evidence = weight * extra
        evidence -= np.minimum(np.maximum(error, 0.0), 0.85 * evidence)
        self.job_evidence = np.minimum(self.job_evidence + evidence, MOST_JOB_EVIDENCE)
        job_s = self.job_s * np.exp(0.7 * np.tanh(error / (0.7 * self.job_evidence + 0.14)))
        self.job_s = np.minimum(np.maximum(job_s, SHORTEST_JOB_S), LONGEST_JOB_S)

    def _fit_job(self, now: Reading, growth: Floats, rows: Flags) -> None:
        rows = rows & (self.job_evidence < _FITTED_JOB_EVIDENCE)
        for row, job_s in self._first_queues.follow(rows, now.busy, growth).items():
            self.job_s, self.job_evidence = self.job_s.copy(), self.job_evidence.copy()
            self.job_s[row] = min(max(job_s, SHORTEST_JOB_S), LONGEST_JOB_S)
            self.job_evidence[row] = _FITTED_JOB_EVIDENCE

    def _work_seen_since_hidden(self, now: Reading, visible_s: Floats) -> Floats:
        """Per second, which arrivals cannot be below. 0 where that is too brief to go by."""
        earlier_s = np.where(self.hidden_s > 0.0, self._served_s, -self.job_s * self._queue)
        self._served_s = earlier_s + now.busy * now.span_s
        mean = (self._served_s + visible_s) / (self.hidden_s + now.span_s)
        return np.minimum(mean, self._most_level) * (self.hidden_s > 1.5 * STEP_S)

    def _track_hidden(
        self, now: Reading, expected: Floats, surprise: Floats, visible_s: Floats, spread: Floats
    ) -> Floats:
        """Carry backlogs forward while they are out of sight, and return the surprises."""
        was_hidden = self.hidden_s > 0.0
        foreseen_s = self.backlog_s + (expected - now.busy) * now.span_s
        surprise = np.where(was_hidden, (visible_s - foreseen_s) / now.span_s, surprise)
        # What shows is a lower bound. Once all shows, the error belongs to the whole stretch.
        at_least = (surprise + 0.3 * (surprise + self.noise * spread)) * (surprise > 0.0)
        revealed = surprise * now.span_s / (self.hidden_s + now.span_s)
        revealed = np.where(was_hidden, np.maximum(revealed, -expected), revealed)
        hidden_s = np.maximum(foreseen_s + at_least * now.span_s, visible_s)
        self.backlog_s = np.where(now.hiding, hidden_s, visible_s)
        self.hidden_s = (self.hidden_s + now.span_s) * now.hiding
        return np.where(now.hiding, at_least, revealed)

    def learn(self, steps: Step) -> None:
        """From several steps, one to a row: how noisy each pool is, and which surprises last."""
        known = ~steps.guessed
        count = known.sum(axis=0)
        sizes = np.minimum(1.25 * np.abs(steps.deviation), 4.0 * self.noise) * known
        earlier = min(max(self._looks - len(known), 0) + 3, _NOISE_MEMORY_LOOKS)
        noise = self.noise
        self.noise = np.maximum((noise * earlier + sizes.sum(0)) / (earlier + count), LEAST_NOISE)
        quick = known & ~steps.misleading & (steps.span_s < 1.5 * STEP_S)
        self.forecast.learn(
            steps.gaps, steps.surprise, noise * scale(steps.expected.clip(0)), quick
        )
        if len(known) < 3:
            return
        arrivals = steps.arrivals
        lasted = (arrivals[1:-1] + arrivals[2:]) / 2 - steps.expected[:-2]
        surprise = steps.surprise[:-2]
        usable = known[:-2] & known[2:] & (steps.span_s[:-2] < 2.5 * STEP_S)
        weight = np.minimum((steps.deviation[:-2] / noise) ** 2, 2.0) * usable
        share = weight * lasted * surprise / (surprise * surprise + 1e-12)
        share = _within(share, 2.0 * weight + 8.0)
        fired = triangles(steps.size[:-2] + SIZES // 2, SIZES)
        self.evidence += np.einsum("tp,tpr->pr", weight, fired)
        self.lasted += np.einsum("tp,tpr->pr", share, fired)
        kept = MOST_EVIDENCE / np.maximum(self.evidence, MOST_EVIDENCE)
        self.evidence *= kept
        self.lasted *= kept
        self.refresh()

    def refresh(self) -> None:
        """Put what was learned or imported to use."""
        lasting = (self.lasted + _PRIOR_EVIDENCE * _PRIOR_LASTING) / (
            self.evidence + _PRIOR_EVIDENCE
        )
        self._lasting = np.minimum(np.maximum(lasting, _LEAST_LASTING), 1.0).ravel()


def _within(values: Floats, bound: Floats | float) -> Floats:
    """Several times quicker than `np.clip` on short arrays."""
    return np.minimum(np.maximum(values, -bound), bound)
