"""Runs a policy that may fail, with the reactive rule standing by."""

import traceback
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from dra_daemon.control.guard import vet
from dra_daemon.events import Event
from dra_daemon.policies.interface import (
    Decision,
    FenceProposal,
    Model,
    Observation,
    Policy,
    PolicyFactory,
    Setup,
    Valuation,
)
from dra_daemon.policies.simple import Reactive

_FIRST_RETRY_S = 30.0
_LAST_RETRY_S = 900.0


class Supervisor:
    """A policy is outside code, so every call into it may raise anything."""

    def __init__(
        self, name: str, factory: PolicyFactory, setup: Setup, models: Mapping[str, Model]
    ) -> None:
        self.name, self.factory, self.setup = name, factory, setup
        self._models = dict(models)
        self._stand_in = Reactive(setup)
        self._events: list[Event] = []
        self._retry_s = _FIRST_RETRY_S
        self._retry_at_s = -float("inf")
        self._now_s = 0.0
        self._policy: Policy | None = None
        self._follows_host = False
        self.failed = False
        self._start()

    @property
    def follows_host(self) -> bool:
        return self._follows_host if self._policy is None else self._policy.follows_host

    def decide(self, seen: Observation) -> Decision:
        self._now_s = seen.time_s
        if self._policy is None and seen.time_s >= self._retry_at_s:
            self._start()
        decision = self._ask(seen) or self._stand_in_for(seen)
        if self._events:
            decision = replace(decision, events=(*self._events, *decision.events))
            self._events.clear()
        return decision

    def explain(self) -> list[Valuation]:
        try:
            return self._policy.explain() if self._policy else []
        except Exception as error:
            self._fail(error)
            return []

    def export_models(self) -> dict[str, Model]:
        """Includes pools that are away for now. A failed policy yields its last good models."""
        try:
            self._models |= self._policy.export_models() if self._policy else {}
        except Exception as error:
            self._fail(error)
        return dict(self._models)

    def _stand_in_for(self, seen: Observation) -> Decision:
        """Pools that share are left to the kernel's weights."""
        decision, fences = self._stand_in.decide(seen), seen.fences
        if fences is None:
            return decision
        nobody = np.zeros_like(fences.idle)
        opened = FenceProposal(fences.maximum, idle=nobody, note="the policy has failed")
        return replace(decision, fences=opened)

    def _ask(self, seen: Observation) -> Decision | None:
        if self._policy is None:
            return None
        try:
            decision = self._policy.decide(seen)
            vet(decision, seen)
        except Exception as error:
            self._fail(error)
            return None
        if self.failed:
            self.failed = False
            message = f"policy {self.name} is back in charge"
            self._events.append(Event("policy_recovered", message, {"policy": self.name}))
        return decision

    def _start(self) -> None:
        try:
            policy = self.factory(self.setup)
        except Exception as error:
            self._fail(error)
            return
        try:
            policy.import_models(self._models)
        except Exception as error:
            if not self._models:
                self._fail(error)
                return
            message = f"policy {self.name} refused its stored models ({error}) and learns afresh"
            self._events.append(
                Event("models_discarded", message, {"policy": self.name}, "warning")
            )
            self._models = {}
            self._start()
            return
        self._policy = policy

    def _fail(self, error: Exception) -> None:
        # A policy that was only watching another manager must not start writing by failing.
        self._follows_host = self.follows_host
        if self._now_s - self._retry_at_s > _LAST_RETRY_S:
            self._retry_s = _FIRST_RETRY_S
        self._policy, self.failed = None, True
        self._retry_at_s = self._now_s + self._retry_s
        self._events.append(
            Event(
                "policy_failed",
                f"policy {self.name} failed: {error!r}; the reactive rule stands in, and "
                f"{self.name} is tried again in {self._retry_s:g} s",
                {"policy": self.name, "traceback": "".join(traceback.format_exception(error))},
                "error",
            )
        )
        self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)
