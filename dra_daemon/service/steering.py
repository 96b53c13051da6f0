"""What the loop is told: the policy file, as amended by its patterns, orders and any trial."""

import math
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from dra_daemon.config.schema import Config
from dra_daemon.control.loop import Loop
from dra_daemon.events import Event
from dra_daemon.service.matches import Matches
from dra_daemon.service.orders import Orders
from dra_daemon.service.store import Store
from dra_daemon.service.trial.trials import Trials


class Steering:
    """For the loop's thread. `reload` and `obey` change nothing if the loop refuses."""

    def __init__(
        self,
        config: Config,
        dry_run_flag: bool,
        matches: Matches,
        store: Store,
        log: Callable[[Event], object],
    ) -> None:
        self._config, self._dry_run_flag = config, dry_run_flag
        self._matches, self._store, self._log = matches, store, log
        self._pin_ends_s = -math.inf
        self._is_applied = True
        self.orders = store.load_orders()
        self.trials = Trials(store, log)

    def first_config(self, now_s: float) -> Config:
        self._matches.search(self._config, now_s)
        return self._without_trial(self._config, self.orders)

    def reload(self, loop: Loop, config: Config, now_s: float) -> None:
        self._matches.search(config, now_s)
        self._is_applied = False
        loop.reload(self._without_trial(config, self.orders))
        self._config = config
        self.trials.cancel("the policy was reloaded")

    def obey(self, loop: Loop, orders: Orders, cause: str) -> None:
        """A trial would compare unlike things from here on, so it ends."""
        self._tell(loop, self._without_trial(self._config, orders), orders, only_weights=False)
        self.orders, self._pin_ends_s = orders, -math.inf
        self._store.save_orders(orders)
        self.trials.cancel(cause)

    def apply(self, loop: Loop) -> None:
        """If this raises, `follow` tries again."""
        self._is_applied = False
        config = self._without_trial(self._config, self.orders)
        config = replace(config, dry_run=self.trials.wants_dry_run(otherwise=config.dry_run))
        self._tell(loop, config, self.orders, self.trials.wants_only_weights())
        self._is_applied = True

    def follow(self, loop: Loop, latencies_s: Mapping[str, float]) -> None:
        """After each look."""
        assert loop.last
        sample = loop.last.sample
        if self._is_applied:
            self.trials.record(loop, latencies_s)
        changed = self.trials.advance(sample.time_s)
        if self._matches.is_due(sample.time_s):
            changed |= self._matches.search(self._config, sample.time_s)
        if sample.wall_time_s >= self._pin_ends_s:
            changed |= self._expire_pins(sample.wall_time_s)
        if changed or not self._is_applied:
            self.apply(loop)

    def _without_trial(self, config: Config, orders: Orders) -> Config:
        dry_run = config.dry_run or self._dry_run_flag or orders.restored
        return replace(self._matches.expand(config), dry_run=dry_run)

    def _tell(self, loop: Loop, config: Config, orders: Orders, only_weights: bool) -> None:
        # Only overrides can be refused, so they go first.
        if (overrides := replace(orders.overrides, weights_only=only_weights)) != loop.overrides:
            loop.override(overrides)
        if config != loop.config:
            loop.switch_to(config)

    def _expire_pins(self, wall_time_s: float) -> bool:
        old = self.orders.overrides
        new = old.in_force(wall_time_s)
        for pool in old.pins.keys() - new.pins.keys():
            self._log(Event("pin_expired", f"{pool}'s pin has run out", {"pool": pool}))
        ends_s = (pin.until_s or math.inf for pin in new.pins.values())
        self._pin_ends_s = min(ends_s, default=math.inf)
        if new != old:
            self.orders = replace(self.orders, overrides=new)
            self._store.save_orders(self.orders)
        return new != old
