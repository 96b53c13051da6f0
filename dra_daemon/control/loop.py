"""Sample, decide, submit, wait: the same loop on a host and in the simulator."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from dra_daemon.backends.interface import Backend, Sample, Wake
from dra_daemon.config.schedule import scheduled
from dra_daemon.config.schema import Config
from dra_daemon.control.controller import Controller, Mandate
from dra_daemon.control.cpus import Handover
from dra_daemon.control.guard import WriteBudget
from dra_daemon.control.limits import Limits, check_limits, check_overrides
from dra_daemon.control.look import Look, Status
from dra_daemon.control.overrides import Overrides
from dra_daemon.control.roster import Roster
from dra_daemon.control.status import status_of
from dra_daemon.control.supervisor import Supervisor
from dra_daemon.errors import DraError
from dra_daemon.policies.interface import Model, PolicyFactory, Setup, Valuation
from dra_daemon.policies.registry import policy_named

_SOON_S = 0.1


class Loop:
    """`stop` and `call_soon` are safe anywhere; the rest belongs to the thread that calls `run`."""

    def __init__(
        self,
        backend: Backend,
        config: Config,
        *,
        policy: PolicyFactory | None = None,
        observers: Sequence[Callable[[Look], None]] = (),
        models: Mapping[str, Mapping[str, Model]] | None = None,
        overrides: Overrides | None = None,
        backlog: Callable[[], Mapping[str, float]] | None = None,
        rescue_memory: bool = True,
        tell_moves: bool = True,
    ) -> None:
        """`models` is by policy, then pool. `backlog` gives queue lengths and must not block."""
        self._backend, self._factory, self._observers = backend, policy, observers
        self._backlog, self._rescue_memory = backlog, rescue_memory
        self._tell_moves = tell_moves
        self._models = {name: dict(by_pool) for name, by_pool in (models or {}).items()}
        self._calls: deque[Callable[[], object]] = deque()
        self._budget = WriteBudget()
        self._stopping = False
        self._policy: Supervisor | None = None
        self._following = False
        self._reviewed_minute: float | None = None
        self.overrides = overrides or Overrides()
        self.urgency: Mapping[str, float] = {}
        """By pool: what to multiply the price of its waiting by."""
        self.last: Look | None = None
        self.config = self._config_now = config
        self._overrides_now = self.overrides
        self.host = backend.attach(config)
        self._controller = self._appoint(Handover())
        self._deadline_s = backend.now_s() + min(config.interval, self.host.first_sample_s)

    def run(self, duration_s: float | None = None) -> None:
        """Until `stop`, the duration or the end of a simulation. Settings stay as they are."""
        backend = self._backend
        end_s = math.inf if duration_s is None else backend.now_s() + duration_s
        while not self._stopping:
            controller = self._controller
            wake = backend.wait(
                min(self._deadline_s, end_s), controller.wakes_on_cpu, controller.wakes_on_memory
            )
            while self._calls:
                self._calls.popleft()()
            if wake is Wake.END or self._stopping:
                return
            # A stream of commands must not keep the loop from looking.
            if wake is not Wake.INTERRUPT or backend.now_s() >= self._deadline_s:
                self._look(woken=wake is Wake.PRESSURE)
            if backend.now_s() >= end_s - 1e-6:
                return

    def stop(self) -> None:
        self._stopping = True
        self._backend.interrupt()

    def call_soon(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        self._backend.interrupt()

    def reload(self, config: Config) -> None:
        """Raises `DraError`, and changes nothing, if the policy does not fit the host."""
        host = self._backend.inspect(config)
        check_limits(config, host)
        pins = {name: pin for name, pin in self._overrides_now.pins.items() if name in config.pools}
        try:
            check_overrides(Overrides(pins=pins), Overrides(), config, host)
        except DraError as error:
            raise DraError(f"this policy would break a pin (see `dra unpin`): {error}") from None
        self._backend.retake()
        self.switch_to(config)

    def retake(self) -> None:
        """Take back the pools that were left to a second writer."""
        self._backend.retake()
        self.switch_to(self.config)

    def switch_to(self, config: Config) -> None:
        """Like `reload`, for a policy already accepted: it works however the host has changed."""
        before, self.config = self.config, config
        try:
            self._attach()
        except Exception:
            self.config = before
            self._attach()
            raise

    def override(self, overrides: Overrides) -> None:
        """Raises `DraError`, and changes nothing, if what is new in them cannot be met."""
        check_overrides(overrides, self._overrides_now, self.config, self.host, self.last)
        self.overrides = overrides
        self._review(force=True)
        self._look_soon()

    def status(self) -> Status:
        assert self._policy
        return status_of(self._controller, self._policy)

    def explain(self) -> list[Valuation]:
        return self._policy.explain() if self._policy else []

    def export_models(self) -> dict[str, dict[str, Model]]:
        if self._policy and (learned := self._policy.export_models()):
            self._models[self._policy.name] = learned
        return dict(self._models)

    def _look(self, woken: bool) -> None:
        sample = self._backend.sample()
        if self._backlog and (queues := self._backlog()):
            sample = self._with_backlog(sample, queues)
        if sample.wall_time_s // 60 != self._reviewed_minute or self._overrides_now.pins:
            self._review(sample.wall_time_s)
        look, changes = self._controller.look(sample, woken, self.urgency)
        for change in changes:
            self._backend.submit(change)
        self.last, self._deadline_s = look, self._controller.next_look_s
        for observer in self._observers:
            observer(look)
        assert self._policy
        if sample.host_changed or self._policy.follows_host != self._following:
            self._attach()

    def _with_backlog(self, sample: Sample, queues: Mapping[str, float]) -> Sample:
        # An application's queue holds work that the kernel has not seen yet, so the two add up.
        lengths = np.array([queues.get(pool.name, 0.0) for pool in self.host.pools])
        return replace(sample, cpu_waiting=sample.cpu_waiting + lengths)

    def _attach(self) -> None:
        self._following = bool(self._policy and self._policy.follows_host)
        # Attaching as a dry run makes the backend let go of anything that dra has set.
        config = replace(self.config, dry_run=True) if self._following else self.config
        self.host = self._backend.attach(config)
        self._review(force=True)
        self._look_soon()

    def _look_soon(self) -> None:
        self._deadline_s = self._backend.now_s() + min(_SOON_S, self.config.interval)

    def _review(self, wall_time_s: float | None = None, force: bool = False) -> None:
        """Apply the schedules and drop pins that have run out."""
        if wall_time_s is None and self.last:
            wall_time_s = self.last.sample.wall_time_s
        config, overrides = self.config, self.overrides
        if wall_time_s is not None:
            overrides = overrides.in_force(wall_time_s)
            minute, self._reviewed_minute = self._reviewed_minute, wall_time_s // 60
            same_minute = minute == self._reviewed_minute and not force
            config = self._config_now if same_minute else scheduled(config, wall_time_s)
        if force or overrides != self._overrides_now or config != self._config_now:
            self._config_now, self._overrides_now = config, overrides
            self._controller = self._appoint(self._controller.handover())

    def _appoint(self, earlier: Handover) -> Controller:
        config, host, overrides = self._config_now, self.host, self._overrides_now
        if host.slots:
            config = replace(config, exclusive=True)
        limits = Limits.resolve(config, host, overrides.pins)
        names = tuple(pool.name for pool in host.pools)
        setup = Setup(
            names,
            len(limits.cpu.placer.units),
            limits.memory.blocks,
            config.interval,
            config.learning,
            host.slots,
            config.frl,
            splits=any(config.pool(name).cpus and config.is_exclusive(name) for name in names),
            shares=bool(limits.cpu.sharers),
        )
        policy = self._policy
        if policy is None or (policy.name, policy.setup) != (config.policy, setup):
            models = self.export_models().get(config.policy, {})
            factory = self._factory or policy_named(config.policy)
            policy = self._policy = Supervisor(config.policy, factory, setup, models)
        observing = policy.follows_host or host.observe_only is not None
        roster = Roster.of(config, host, overrides, observing)
        mandate = Mandate(config, host, limits, roster, self._rescue_memory, self._tell_moves)
        return Controller(mandate, policy, self._budget, self.last, earlier)
