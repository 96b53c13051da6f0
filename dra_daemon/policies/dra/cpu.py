"""What each CPU is worth to each pool: the chance that it will be needed, times the weight."""

import numpy as np

from dra_daemon.policies.exchange import exchange
from dra_daemon.policies.interface import Model, Observation, Proposal, Setup, Valuation

FAST_LOOK_S = 0.1


class CpuTrader:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.next_look_s = setup.interval_s
        self.wake_on_pressure = True
        self._use = np.zeros(len(setup.pools))
        self._valuations: tuple[np.ndarray, Proposal] | None = None

    def propose(self, seen: Observation) -> Proposal | None:
        cpu, units = seen.cpu, self._setup.cpu_units
        rate = 1 - 0.7 ** (seen.elapsed_s / FAST_LOOK_S) if self._valuations else 1.0
        self._use += rate * seen.measured * (cpu.busy - self._use)
        waiting = cpu.waiting * seen.measured * (cpu.busy > 0.5 * cpu.held)
        need = self._use + np.minimum(waiting / 4, units / 2)
        spread = 0.5 * np.sqrt(self._use + 0.2) + 0.2
        excess = (np.arange(units + 1) + 0.5 - need[:, None]) / spread[:, None]
        price = seen.weights * (1 + np.minimum(waiting, 8) / 2)
        worth = price[:, None] * (1 - np.tanh(0.85 * excess)) / 2
        proposal = exchange(worth, cpu)
        self._valuations = worth, proposal
        self.wake_on_pressure = not (waiting > 0.1).any()
        interval_s = self._setup.interval_s
        self.next_look_s = interval_s if self.wake_on_pressure else min(FAST_LOOK_S, interval_s)
        return proposal

    def explain(self) -> list[Valuation]:
        if self._valuations is None:
            return []
        worth, proposal = self._valuations
        assert proposal.gain is not None and proposal.loss is not None
        return [
            Valuation(pool, "cpu", float(gain), float(loss), tuple(curve[:-1].tolist()))
            for pool, gain, loss, curve in zip(
                self._setup.pools, proposal.gain, proposal.loss, worth, strict=True
            )
        ]

    def export_model(self, row: int) -> Model:
        return {}

    def import_model(self, row: int, model: Model) -> None:
        """Nothing is learned yet."""
