import numpy as np
import pytest

from dra_daemon.policies.interface import Decision, Policy, Proposal
from dra_daemon.policies.simple import Static
from support.machine import Machine

POOLS = """
pools:
  web: {unit: web.slice, cpus: {max: 5}}
  batch: {unit: batch.slice}
"""

ANSWERS = {
    "exception": lambda held: 1 / 0,
    "nothing": lambda held: None,
    "NaN counts": lambda held: Decision(1, Proposal(held * np.nan)),
    "NaN values": lambda held: Decision(1, Proposal(held, held * np.nan)),
    "NaN delay": lambda held: Decision(np.nan),
    "above a maximum": lambda held: Decision(1, Proposal(np.array([6, 1, 1]))),
    "an empty pool": lambda held: Decision(1, Proposal(np.array([4, 4, 0]))),
    "more than the host": lambda held: Decision(1, Proposal(held + 1)),
    "too few pools": lambda held: Decision(1, Proposal(np.array([4, 4]))),
    "unmanaged memory": lambda held: Decision(1, None, Proposal(held)),
}


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_a_failing_policy_gives_way_loudly_and_is_tried_again(start, answer):
    class FailsAtFirst(Policy):
        def decide(self, seen):
            return answer(seen.cpu.held) if seen.time_s < 20 else Decision(1)

    machine = Machine.unsplit(["web", "batch", "other"])
    daemon = start(machine, POOLS, policy=FailsAtFirst)
    daemon.run(2)
    machine.groups["web"].threads = 12
    daemon.run(10)
    assert [event.level for event in daemon.named("policy_failed")] == ["error"]
    assert daemon.loop.status().fallback
    assert machine.counts()["web"] == 5
    daemon.run(30)
    assert len(daemon.named("policy_recovered")) == 1
    assert not daemon.loop.status().fallback


def test_writes_are_bounded_however_restless_the_policy(start):
    class Restless(Policy):
        def decide(self, seen):
            return Decision(1e-9, Proposal(seen.cpu.held[[1, 0, 2]]))

    machine = Machine.unsplit(["web", "batch", "other"])
    machine.groups["web"].threads = 3
    start(machine, "max_writes_per_second: 4" + POOLS, policy=Restless).run(60)
    assert 200 < len(machine.writes) <= 4 * 61 + 3


def test_a_slow_policy_sees_means_since_its_own_last_look(start):
    observations = []

    class Slow(Policy):
        def decide(self, seen):
            observations.append(seen)
            return Decision(10)

    machine = Machine.unsplit(["web", "batch", "other"])
    daemon = start(machine, POOLS, policy=Slow)
    daemon.run(6)
    machine.groups["web"].threads = 2
    daemon.run(5)
    assert [seen.elapsed_s for seen in observations] == pytest.approx([1, 10])
    assert observations[1].cpu.busy[0] == pytest.approx(1)


def test_damaged_models_are_dropped_and_the_policy_runs(start):
    class Picky(Static):
        def import_models(self, models):
            self.rates = [float(model["rate"]) for model in models.values()]

    machine = Machine.unsplit(["web", "batch", "other"])
    daemon = start(machine, POOLS, policy=Picky, models={"dra": {"web": {"rate": "damaged"}}})
    daemon.run(3)
    assert len(daemon.named("models_discarded")) == 1
    assert not daemon.loop.status().fallback


def test_models_survive_a_pool_leaving_and_a_changed_cpu_count(start):
    machine = Machine.unsplit(["web", "batch", "other"])
    machine.groups["batch"].threads = 4
    daemon = start(machine, POOLS)
    daemon.run(120)

    def outputs():
        return daemon.loop.export_models()["dra"]["batch"]["cpu"]["outputs"][:-1]

    learned = outputs()
    assert any(learned)
    machine.groups["batch"].present, machine.online = False, frozenset(range(6))
    machine.changed = True
    daemon.run(5)
    assert outputs() == learned
    machine.groups["batch"].present, machine.changed = True, True
    daemon.run(5)
    assert outputs() == pytest.approx(learned, abs=0.2)
    assert not daemon.named("models_discarded") + daemon.named("policy_failed")


def test_a_policy_that_follows_the_host_writes_nothing_until_it_takes_over(start):
    held = []

    class Apprentice(Policy):
        follows_host = True

        def decide(self, seen):
            held.append(seen.cpu.held.tolist())
            self.follows_host = seen.time_s < 5
            return Decision(1, Proposal(np.array([5, 2, 1])))

    machine = Machine.unsplit(["web", "batch", "other"])
    for name, cpus in {"web": {0}, "batch": {1, 2, 3, 4, 5, 6}, "other": {7}}.items():
        machine.groups[name].cpus = frozenset(cpus)
    daemon = start(machine, POOLS, policy=Apprentice)
    daemon.run(4)
    assert (machine.writes, held[-1], daemon.loop.status().mode) == ([], [1, 6, 1], "observing")
    daemon.run(4)
    assert machine.counts() == {"web": 5, "batch": 2, "other": 1}
