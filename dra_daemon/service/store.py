"""What the daemon keeps across restarts: models, the operators' orders and the latest trial."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from dra_daemon.events import Event
from dra_daemon.service.orders import ORDERS_FILE, Orders
from dra_daemon.service.protocol import TrialReport
from dra_daemon.service.stored import StoredFile
from dra_daemon.service.threads import Saver
from dra_daemon.storage import remove_drafts

_TRIAL_FILE = "trial.json"

Models: TypeAlias = dict[str, dict[str, dict[str, Any]]]
"""By policy, then pool."""


class Store:
    """With no folder, it loads nothing and saves nothing."""

    def __init__(
        self, state_dir: Path | None, saver: Saver, log: Callable[[Event], object]
    ) -> None:
        self._saver = saver
        self._models = state_dir and StoredFile(state_dir / "models.json", Models, log)
        self._orders = state_dir and StoredFile(state_dir / ORDERS_FILE, Orders, log)
        self._trial = state_dir and StoredFile(state_dir / _TRIAL_FILE, TrialReport, log)
        if state_dir:
            with suppress(OSError):
                remove_drafts(state_dir)

    def load_models(self) -> Models:
        return (self._models and self._models.load()) or {}

    def load_orders(self) -> Orders:
        return (self._orders and self._orders.load()) or Orders()

    def load_trial(self) -> TrialReport | None:
        return self._trial.load() if self._trial else None

    def save_trial(self, report: TrialReport) -> None:
        if file := self._trial:
            self._saver.save("trial", lambda: file.save(report))

    def save_models(self, models: Models) -> None:
        if (file := self._models) and models:
            self._saver.save("models", lambda: file.save(models))

    def save_orders(self, orders: Orders) -> None:
        if file := self._orders:
            self._saver.save("overrides", lambda: file.save(orders))

    def keep_refused_models(self) -> None:
        """Before the next save replaces them."""
        if file := self._models:
            self._saver.save("refused models", lambda: file.put_aside("does not fit the policy"))

    def orders_are_durable(self, timeout_s: float) -> bool:
        saved = self._saver.wait(timeout_s) and "overrides" not in self._saver.failing
        return saved and self._orders is not None
