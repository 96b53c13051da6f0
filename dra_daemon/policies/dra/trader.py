"""What the default policy asks of the estimator of each resource."""

from typing import Protocol

from dra_daemon.policies.interface import Model, Observation, Proposal, Valuation


class Trader(Protocol):
    next_look_s: float
    wake_on_pressure: bool
    """Both as of the last `propose`."""

    def propose(self, seen: Observation) -> Proposal | None:
        """Learn from this look, value every pool's units, and run the exchange."""

    def explain(self) -> list[Valuation]: ...

    def export_model(self, row: int) -> Model: ...

    def import_model(self, row: int, model: Model) -> None: ...
