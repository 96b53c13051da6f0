"""The real loop under seeded faults, with the safety promises checked at every write and step.

Faults come in storms. After each calm spell dra must also have put everything right.
`make soak` runs the same for a million steps.
"""

import os
import random
import traceback
from collections import Counter, deque
from itertools import combinations, permutations

import numpy as np
import pytest

from dra_daemon.backends.interface import IDLE, SetCpus, SetMemoryLimit, SetWeight
from dra_daemon.backends.undo import UndoRecord
from dra_daemon.control.guard import fit
from dra_daemon.control.loop import Loop
from dra_daemon.policies.dra.traders import Traders
from dra_daemon.policies.interface import Decision, FenceProposal, Proposal
from dra_daemon.units import GIB, MIB, format_cpu_list
from support.machine import STEP_S, Machine, MachineBackend, policy_file

STEPS_PER_SEED = 2500
SEEDS = -(-int(os.environ.get("DRA_FAULT_STEPS", 15_000)) // STEPS_PER_SEED)
STORM_STEPS, CALM_STEPS = 350, 150
WRITES_PER_SECOND = 20
HEADROOM = 64 * MIB
BLOCK = 128 * MIB
RESERVE = 512 * MIB

NONSENSE = [
    lambda market: 1 / 0,
    lambda market: Proposal(market.held * np.nan),
    lambda market: Proposal(market.held, market.busy * np.nan, market.busy),
    lambda market: Proposal(market.held + 1),
    lambda market: Proposal(-market.held),
    lambda market: Proposal(market.held[:-1]),
    lambda market: Proposal(np.eye(len(market.held), dtype=int)[0] * market.held.sum()),
    lambda market: "more",
]


class Killed(BaseException):
    """SIGKILL: nothing in dra gets to handle it."""


def unreliable(rng):
    """The default policy, which now and then answers at random or makes no sense."""

    class Unreliable(Traders):
        def decide(self, seen):
            decision = super().decide(seen)
            if rng.random() < 0.002:
                return Decision(0.1, rng.choice(NONSENSE)(seen.cpu))
            if rng.random() < 0.3:
                memory, fences = (
                    seen.memory and shuffled(seen.memory),
                    seen.fences and moved(seen.fences),
                )
                return Decision(0.1, shuffled(seen.cpu), memory, fences=fences)
            return decision

    def shuffled(market):
        need = np.array([rng.uniform(0, market.held.sum()) for _ in market.held])
        total = market.held.sum()
        return Proposal(fit(market.minimum, market.minimum, market.maximum, total, need))

    def moved(market):
        reach = rng.randint(1, market.units)
        counts = np.where(market.tiers == market.tiers.max(), reach, market.held)
        counts = np.clip(counts, market.minimum, market.maximum)
        for tier in range(1, market.tiers.max() + 1):
            above = counts[(market.tiers >= 0) & (market.tiers < tier)].min(initial=market.units)
            counts = np.where(market.tiers == tier, np.minimum(counts, above), counts)
        return FenceProposal(counts, idle=market.can_idle & (rng.random() < 0.7))

    return Unreliable


def check_events(look):
    """Only the nonsense may fail: the default policy has to cope with every storm."""
    for event in look.events:
        if event.name == "policy_failed":
            assert "policies/dra/" not in event.fields["traceback"], event.fields["traceback"]


class StormyMachine(Machine):
    def prepare(self, rng, state_dir, exclusive_share):
        self.rng, self.state_dir = rng, state_dir
        listed = [name for name in self.groups if name != "other"]
        self.exclusive = set(listed[: round(exclusive_share * len(listed))])
        if exclusive_share == 1:
            self.exclusive = set(self.groups)
        self.weights = {"other": 1} | {name: rng.randint(1, 10) for name in listed}
        self.cpu_bounds, self.memory_bounds = {"other": (1, len(self.online))}, {}
        lines = []
        for name in listed:
            confined = frozenset(rng.sample(sorted(self.online), 3))
            self.groups[name].cpus = rng.choice(
                [self.online, confined if name in self.exclusive else self.online]
            )
            least, most = self.cpu_bounds[name] = rng.randint(1, 2), rng.randint(3, 12)
            floor, cap = self.memory_bounds[name] = (
                rng.randint(0, 2) * GIB,
                rng.randint(3, 16) * GIB,
            )
            lines.append(
                f"  {name}: {{cgroup: /{name}, weight: {self.weights[name]}, "
                f"exclusive: {name in self.exclusive}, "
                f"cpus: {{min: {least}, max: {most}}}, memory: {{min: {floor}B, max: {cap}B}}}}"
            )
        self.config = policy_file(
            state_dir,
            f"max_writes_per_second: {WRITES_PER_SECOND}\nmemory_block: {BLOCK}B\npools:\n"
            + "\n".join(lines),
            exclusive=exclusive_share == 1,
        )
        self.originals = self.settings()
        self.recent_writes = deque()
        self.recent_anonymous = {name: deque([0], maxlen=400) for name in self.groups}
        # Kinds of write that were chosen before a pool came or went.
        self.outdated = set()
        self.stall_until = 0
        self.met = Counter()

    @property
    def stormy(self):
        return self.steps % (STORM_STEPS + CALM_STEPS) < STORM_STEPS

    def is_kept_apart(self):
        """No exclusive pool has a CPU in common with another pool."""
        present = [name for name, group in self.groups.items() if group.present]
        return all(
            self.effective(one).isdisjoint(self.effective(another))
            for one, another in combinations(present, 2)
            if not self.exclusive.isdisjoint((one, another))
        )

    def strikes(self, fault, chance):
        struck = self.stormy and self.rng.random() < chance
        self.met[fault] += struck
        return struck

    def may_work(self):
        if self.strikes("slow write", 0.01):
            self.stall_until = self.steps + self.rng.randint(1, 30)
        return self.steps >= self.stall_until

    def step(self):
        rng = self.rng
        name = rng.choice(list(self.groups))
        group = self.groups[name]
        if rng.random() < 0.1:
            group.threads = rng.choice([0, 0.5, 3, 40])
        if name != "other" and self.strikes("memory step", 0.03):
            group.wanted_anonymous = group.anonymous + rng.uniform(-2, 2.5) * GIB
            group.wanted_anonymous = max(group.wanted_anonymous, 0)
            group.wanted_cache = rng.uniform(0, 4 * GIB)
        if name != "other" and (self.strikes("vanish", 0.004) or not group.present):
            # A recreated pool has lost its memory and all that dra had set.
            group.present = not group.present and (rng.random() < 0.3 or not self.stormy)
            group.cpus, group.limit, group.weight = self.originals[name]
            group.anonymous = group.cache = 0
            self.changed = True
            self.outdated = {SetCpus, SetMemoryLimit}
        if self.strikes("kill", 0.002):
            raise Killed
        super().step()
        for name, group in self.groups.items():
            self.recent_anonymous[name].append(group.anonymous)
        if self.steps % (STORM_STEPS + CALM_STEPS) == STORM_STEPS + CALM_STEPS - 1:
            self.check_recovery()

    def submitted(self, change):
        """Limits are judged by what dra could know: the pools as they were when it chose."""
        self.outdated -= {type(write) for write in change.writes}
        for write in change.writes + change.shrinks:
            self.recent_writes.append(self.steps)
            group = self.groups[write.pool]
            if isinstance(write, SetCpus | SetWeight) or not group.present:
                continue
            if group.limit is None:
                assert write.limit_bytes >= group.used, "a first limit is below use"
            if group.limit is None or write.limit_bytes < group.limit:
                assert write.limit_bytes >= group.anonymous + HEADROOM - 1, "below the floor"
                assert write.limit_bytes >= self.memory_bounds[write.pool][0]
                if write in change.writes:
                    assert write.limit_bytes >= group.used - 1, "this write would reclaim"
                else:
                    assert write.limit_bytes >= group.used * 0.85 - BLOCK, "not a step"
            else:
                assert write.limit_bytes <= self.memory_bounds[write.pool][1]
        while self.recent_writes and self.recent_writes[0] < self.steps - 10 / STEP_S:
            self.recent_writes.popleft()
        assert len(self.recent_writes) <= 11 * WRITES_PER_SECOND + 10 * len(self.groups)

    def write(self, write):
        if self.strikes("kill between writes", 0.005):
            raise Killed
        if self.strikes("refused write", 0.05):
            raise OSError("refused")
        try:
            self.write_and_check(write)
        except (AssertionError, KeyError):
            # The write lane would take an ordinary exception for one more refused write.
            pytest.fail(traceback.format_exc())
        if self.strikes("applied but reported failed", 0.02):
            raise OSError("timed out")

    def write_and_check(self, write):
        self.check_original_is_on_disk(write)
        group = self.groups[write.pool]
        was_split, count, limit = self.is_kept_apart(), len(group.cpus), group.limit
        super().write(write)
        if isinstance(write, SetCpus):
            assert write.cpus, "an empty set"
            assert self.exclusive or write.pool != "other", "an unlisted unit is confined"
            if was_split and SetCpus not in self.outdated:
                least, most = self.cpu_bounds[write.pool]
                assert self.is_kept_apart(), "two pools share a CPU"
                assert min(least, count) <= len(write.cpus) <= max(most, count)
        elif isinstance(write, SetWeight):
            assert write.pool not in {*self.exclusive, "other"}
            assert write.weight in (IDLE, 100 * self.weights[write.pool])
        elif (
            limit is not None and write.limit_bytes > limit and SetMemoryLimit not in self.outdated
        ):
            self.check_raise_is_funded(write.pool, limit)

    def check_original_is_on_disk(self, write):
        cpus, limit, weight = self.originals[write.pool]
        kinds = {SetCpus: ("cpu", format_cpu_list(cpus)), SetWeight: ("weight", str(weight or ""))}
        kind, original = kinds.get(type(write), ("memory", str(limit or "")))
        stored = UndoRecord(self.state_dir, "machine", "this boot").originals
        assert stored[write.pool, kind].values["value"] == original

    def check_raise_is_funded(self, receiver, old_limit):
        promised = sum(group.limit or 0 for group in self.groups.values() if group.present)
        if promised > self.memory_bytes - RESERVE + BLOCK:
            self.met["exhaustion"] += 1
            wanted = max(self.recent_anonymous[receiver])
            assert old_limit <= wanted * 1.35 + 4 * BLOCK, "granted before it was freed"

    def check_recovery(self):
        self.met["recovery"] += 1
        assert self.is_kept_apart()
        for heavy, light in permutations(self.groups.keys() - self.exclusive - {"other"}, 2):
            if self.weights[heavy] > self.weights[light]:
                clear = self.effective(heavy) - self.effective(light)
                assert len(clear) >= self.cpu_bounds[heavy][0], "a minimum is not kept clear"
                assert self.groups[heavy].weight != IDLE
        for name, count in self.counts().items():
            least, most = self.cpu_bounds[name]
            assert least <= count <= most
        for name, (_, most) in self.memory_bounds.items():
            group = self.groups[name]
            others = sum(
                max(low, BLOCK) for key, (low, _) in self.memory_bounds.items() if key != name
            )
            ceiling = min(most, self.memory_bytes - RESERVE - others)
            assert not group.frozen or group.limit >= ceiling, "frozen by a limit of dra's"


# The fixed seeds recreate a pool that is being shrunk, and make overlapping pools swap CPUs.
@pytest.mark.parametrize(
    ("seed", "exclusive_share"),
    [(seed, (1, 0, 0.4)[seed % 3]) for seed in range(SEEDS)]
    + [(30, 1), (88, 1), (351, 1), (307, 0)],
)
def test_promises_hold_through_storms_of_faults(seed, exclusive_share, tmp_path):
    rng = random.Random(seed)
    names = [*"abcde"[: rng.randint(2, 5)], *["other"] * (seed % 2)]
    machine = StormyMachine.unsplit(names, cpus=rng.randint(12, 20))
    machine.prepare(rng, tmp_path, exclusive_share)

    while machine.steps < STEPS_PER_SEED:
        backend = MachineBackend(tmp_path, machine)
        try:
            loop = Loop(backend, machine.config, policy=unreliable(rng), observers=[check_events])
            loop.run((STEPS_PER_SEED - machine.steps) * STEP_S)
        except Killed:
            stopped_for_good = rng.random() < 0.3
            survivor = MachineBackend(tmp_path, machine)
            survivor.restore(keep_cpus=not stopped_for_good)
            survivor.close()
            assert not any(group.limit or group.weight == IDLE for group in machine.groups.values())
            assert not stopped_for_good or machine.settings() == machine.originals
        else:
            backend.restore()
            assert machine.settings() == machine.originals
        finally:
            backend.close()

    assert machine.met["recovery"] == STEPS_PER_SEED // (STORM_STEPS + CALM_STEPS)
    assert machine.met["slow write"]
    assert machine.writes
