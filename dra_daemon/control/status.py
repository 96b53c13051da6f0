"""The controller's state, as `dra status` and the metrics show it."""

from dra_daemon.control.controller import Controller
from dra_daemon.control.look import Mode, PoolStatus, Status
from dra_daemon.control.roster import Roster
from dra_daemon.control.supervisor import Supervisor


def status_of(controller: Controller, policy: Supervisor) -> Status:
    mandate = controller.mandate
    cpu, memory = mandate.limits.cpu, mandate.limits.memory
    per_unit = cpu.placer.cpus_per_unit
    least, most = cpu.reach()
    pools = tuple(
        PoolStatus(
            facts.name,
            mandate.roster.states[row],
            float(mandate.limits.weights[row]),
            int(least[row]) * per_unit,
            int(most[row]) * per_unit,
            int(memory.minimum_bytes[row]) if memory.managed[row] else None,
            int(memory.maximum_bytes[row]) if memory.managed[row] else None,
            facts.name in controller.stalled,
            facts.stood_down or mandate.host.observe_only or "",
            not mandate.config.shares(facts.name),
        )
        for row, facts in enumerate(mandate.host.pools)
    )
    mode = _mode(mandate.roster)
    return Status(mode, policy.name, policy.failed, per_unit, memory.block_bytes, pools)


def _mode(roster: Roster) -> Mode:
    if "observed" in roster.states:
        return "observing"
    if roster.names and roster.paused.all():
        return "paused"
    return (
        "dry-run"
        if (roster.rehearsed | roster.hands_off).all() and roster.rehearsed.any()
        else "live"
    )
