"""One look, with no clock and no I/O: a sample goes in, and changes and events come out."""

import math
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Counts, Floats
from dra_daemon.backends.interface import Change, Holdings, Host, Sample, SetCpus, SetWeight
from dra_daemon.config.schema import Config
from dra_daemon.control import fence_narration, narration, starvation
from dra_daemon.control.cpus import CpuAllocation, Handover
from dra_daemon.control.guard import LEAST_LOOK_GAP_S, WriteBudget
from dra_daemon.control.headroom import WATCH_GAP_S, Headroom
from dra_daemon.control.limits import Limits
from dra_daemon.control.look import Look
from dra_daemon.control.memory import MemoryLedger
from dra_daemon.control.narration import Trade
from dra_daemon.control.placement import Placer
from dra_daemon.control.roster import Roster
from dra_daemon.control.supervisor import Supervisor
from dra_daemon.control.window import merge
from dra_daemon.events import Event
from dra_daemon.policies.interface import (
    Decision,
    FenceMarket,
    FenceProposal,
    Market,
    Observation,
    Proposal,
)

_EARLY_S = 1e-3
"""A look this much before the policy is due counts as on time."""


class Mandate(Struct, frozen=True):
    """Everything that a controller takes as fixed. When any of it changes, another takes over."""

    config: Config
    host: Host
    limits: Limits
    roster: Roster
    rescue_memory: bool
    tell_moves: bool
    """Wording a move costs as much as deciding it, so runs that nobody reads do without."""


class Controller:
    def __init__(
        self,
        mandate: Mandate,
        policy: Supervisor,
        budget: WriteBudget,
        last: Look | None,
        earlier: Handover,
    ) -> None:
        self.mandate, self._policy, self._budget = mandate, policy, budget
        config, host, limits, roster = mandate.config, mandate.host, mandate.limits, mandate.roster
        names = roster.names
        intended = last.allocation if last else Holdings((), ())
        known = last.pools if last else ()
        self._cpus = CpuAllocation(limits.cpu, host, roster, earlier)
        self._headroom = Headroom(len(names), config.interval, host.slots, mandate.rescue_memory)
        self._memory = MemoryLedger(
            limits.memory,
            roster,
            self._headroom,
            config.on_exhaustion == "raise",
            dict(zip(known, intended.memory_limit_bytes, strict=True)),
        )
        self._manages_memory = limits.memory.blocks > 0
        self._observing = bool(roster.hands_off.all())
        self._announced = known == names
        self._unseen: Sample | None = None
        self._asked: tuple[Observation, Decision] | None = None
        self._policy_due_s = self._memory_due_s = -math.inf
        self._allocation = intended
        self.stalled: frozenset[str] = frozenset()
        self.next_look_s = -math.inf
        self.wakes_on_cpu = False
        self.wakes_on_memory = self._manages_memory and self._headroom.rescues

    def handover(self) -> Handover:
        return self._cpus.handover()

    def look(
        self, sample: Sample, woken: bool, urgency: Mapping[str, float]
    ) -> tuple[Look, list[Change]]:
        mandate, now_s = self.mandate, sample.time_s
        events = [*sample.events, *self._note_failures(sample)]
        mean = self._unseen = merge(self._unseen, sample)
        cpu = self._cpus.open(sample, mean)
        fences = self._cpus.fences.market(mean)
        memory = None
        if self._manages_memory and sample.memory and mean.memory:
            memory = self._memory.open(sample, sample.memory, mean.memory)
        if self._observing:
            cpu = _as_live(cpu, sample, mandate.limits.cpu.placer)

        cpu_proposal = memory_proposal = fence_proposal = None
        woken = woken and self.wakes_on_cpu
        due = (woken or now_s >= self._policy_due_s - _EARLY_S) and mean.elapsed_s > 0
        if due or self._asked is None:
            seen = Observation(
                now_s,
                sample.wall_time_s,
                mean.elapsed_s,
                woken,
                mean.measured,
                _weights(mandate, urgency),
                cpu,
                memory,
                fences,
            )
            decision = Decision(mandate.config.interval)
            if due and mandate.roster.names:
                decision = self._policy.decide(seen)
            self._asked, self._unseen = (seen, decision), None
            self._policy_due_s = now_s + max(decision.next_look_s, LEAST_LOOK_GAP_S)
            self.wakes_on_cpu = decision.wake_on_pressure
            cpu_proposal, memory_proposal = decision.cpu, decision.memory
            fence_proposal = decision.fences
            events += decision.events

        changes: list[Change] = []
        trades: list[Trade] = []
        if self._observing:
            self._allocation = sample.holdings
            self._memory.forget()
        else:
            may_write = self._budget.allows(now_s, mandate.config.max_writes_per_second) and not (
                sample.writing or sample.host_changed
            )
            if memory is not None:
                changes += self._move_memory(sample, memory, memory_proposal, may_write, trades)
                events += self._note_stalls()
            if may_write:
                if fences:
                    events += self._move_fences(now_s, fences, fence_proposal)
                changes += self._move_cpus(sample, cpu, cpu_proposal, trades)
            for change in changes:
                self._budget.spend(len(change.writes) + len(change.shrinks))
            events += self._narrate(trades, may_write)

        gap_s = WATCH_GAP_S if self._headroom.watchful else mandate.config.interval
        if self._cpus.fences.holds_a_pool_back:
            gap_s = min(gap_s, starvation.WATCH_GAP_S)
        self.next_look_s = min(self._policy_due_s, now_s + gap_s)
        names = mandate.roster.names
        return Look(names, sample, self._allocation, *self._asked, tuple(events)), changes

    def _move_cpus(
        self,
        sample: Sample,
        market: Market,
        proposal: Proposal | None,
        trades: list[Trade],
    ) -> list[Change]:
        split = self._cpus.split
        before = split.held
        if (counts := _chosen(market, proposal, before)) is not before:
            split.settle(counts, sample.time_s)
            per_unit = self.mandate.limits.cpu.placer.cpus_per_unit
            trades.append(Trade("cpu", per_unit, before, split.held, market, proposal))
        writes = self._cpus.writes(sample)
        return [Change(writes)] if writes else []

    def _move_fences(
        self, now_s: float, market: FenceMarket, proposal: FenceProposal | None
    ) -> list[Event]:
        mandate, fences = self.mandate, self._cpus.fences
        before = dict(fences.stances)
        fences.settle(market, proposal, now_s)
        if not (mandate.tell_moves and self._announced) or fences.stances == before:
            return []
        change = fence_narration.FenceChange(
            market,
            proposal,
            before,
            fences.stances,
            self._asked[0].weights if self._asked else market.weights,
            mandate.limits.cpu.placer.cpus_per_unit,
        )
        return list(fence_narration.events(change, mandate.roster, self._cpus.cpus))

    def _move_memory(
        self,
        sample: Sample,
        market: Market,
        proposal: Proposal | None,
        may_write: bool,
        trades: list[Trade],
    ) -> list[Change]:
        assert sample.memory
        may_write = may_write and sample.time_s >= self._memory_due_s
        before = self._memory.held
        self._memory.intend(_chosen(market, proposal if may_write else None, before))
        if self._memory.held is not before:
            block_bytes = self.mandate.limits.memory.block_bytes
            trades.append(Trade("memory", block_bytes, before, self._memory.held, market, proposal))
        change = self._memory.settle(sample, sample.memory) if may_write else None
        if change is None:
            return self._memory.rescue()
        self._memory_due_s = sample.time_s + self.mandate.host.memory_pace_s
        return [change, *self._memory.rescue()]

    def _narrate(self, trades: list[Trade], settled: bool) -> list[Event]:
        allocation = Holdings(self._cpus.cpus, self._memory.limits_bytes, self._cpus.weights)
        if allocation != self._allocation:
            self._allocation = allocation
        roster = self.mandate.roster
        events = []
        if not self._announced:
            # Making a first split is no move, but changing one that was already in force is.
            trades = [trade for trade in trades if (trade.before == trade.market.held).all()]
            self._announced = settled
            events = [narration.split(roster, self._allocation)] if settled else []
        if not self.mandate.tell_moves:
            return events
        weights = self._asked[0].weights if self._asked else None
        return [
            move for one in trades for move in narration.moves(one, roster, allocation, weights)
        ] + events

    def _note_failures(self, sample: Sample) -> list[Event]:
        names = self.mandate.roster.names
        for failure in sample.failures:
            write = failure.write
            if write.pool in names and isinstance(write, SetCpus | SetWeight):
                self._cpus.write_failed(write, sample.time_s)
            elif write.pool in names:
                self._memory.write_failed(names.index(write.pool), sample.time_s)
        return [narration.write_failed(failure) for failure in sample.failures]

    def _note_stalls(self) -> list[Event]:
        if not (self.stalled or self._headroom.any_in_danger):
            return []
        names, limits_bytes = self.mandate.roster.names, self._memory.limits_bytes
        before = self.stalled
        self.stalled = frozenset(names[pool] for pool in np.flatnonzero(self._memory.stalled()))
        return [
            narration.memory_stalled(name, limits_bytes[names.index(name)] or 0)
            for name in sorted(self.stalled - before)
        ] + [narration.memory_recovered(name) for name in sorted(before - self.stalled)]


def _weights(mandate: Mandate, urgency: Mapping[str, float]) -> Floats:
    if not urgency:
        return mandate.limits.weights
    weights: Floats = mandate.limits.weights * np.array(
        [urgency.get(name, 1.0) for name in mandate.roster.names]
    )
    return weights


def _chosen(market: Market, proposal: Proposal | None, before: Counts) -> Counts:
    """`before` itself when nothing changes, so that later steps can tell at a glance."""
    counts = proposal.counts if proposal else market.held
    return before if counts is before or counts.tolist() == before.tolist() else counts.copy()


def _as_live(market: Market, sample: Sample, placer: Placer) -> Market:
    """The market of another manager, whose allocations dra's limits do not bind."""
    sizes = np.array([len(cpus) for cpus in sample.holdings.cpus], dtype=np.int64)
    held = np.minimum(sizes // placer.cpus_per_unit, len(placer.units))
    return Market(
        held,
        np.minimum(held, 1),
        np.where(held > 0, len(placer.units), 0),
        market.transfer_cost,
        market.busy,
        market.waiting,
    )
