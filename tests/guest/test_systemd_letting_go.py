"""However dra ends, the host gets its settings back."""

import os
import re
import signal
import sys
import time
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

from dra_daemon.backends.interface import Change, SetCpus, SetMemoryLimit
from dra_daemon.backends.systemd import SystemdBackend
from dra_daemon.config.load import load
from support.guest import (
    MIB,
    POLICY,
    SLICES,
    cpus,
    is_managed,
    is_split,
    memory_high,
    oom_kills,
    settings,
    sh,
    show,
    three_pools,
    until,
    weight,
)

STATE = Path("/var/lib/dra")


@pytest.fixture
def before(guest):
    """The settings of a host on which an administrator has set a few."""
    guest.slices("web.slice", "db.slice")
    guest.slices("batch.slice", AllowedCPUs="0-6")
    sh("systemctl set-property --runtime db.slice AllowedCPUs=1-7 MemoryHigh=1800M")
    return settings()


def limits_are_lifted():
    return (memory_high("web.slice"), memory_high("db.slice")) == (None, 1800 * MIB)


def until_managed():
    until(lambda: is_managed() and memory_high("db.slice") < 1800 * MIB, 90)


def kill_dra(sent=signal.SIGKILL):
    os.kill(int(show("dra", "MainPID")), sent)


@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_sigkill_under_load(guest, before, kills):
    guest.start_dra(three_pools())
    guest.run("""sleep infinity | python3 -c 'held = b"x" * 200 * 2**20; input()'""", "web.slice")
    ooms = oom_kills()
    for turn in range(kills):
        until_managed()
        load = guest.burn(SLICES[turn % 3], 3)
        time.sleep(turn % 5 * 0.1)  # Some kills land among the writes that the load sets off.
        kill_dra()
        until(limits_are_lifted, 60)
        assert is_split()
        guest.stop(load)
        until(lambda: show("dra", "ActiveState") == "active", 90)
    until_managed()
    guest.stop("dra")
    assert settings() == before
    assert oom_kills() == ooms
    assert not guest.events("stood_down")


@pytest.mark.slow
def test_a_kill_before_any_step_of_a_write_or_a_restore(guest, before):
    guest.policy(three_pools())
    config = load(POLICY).config
    writes = (
        SetCpus("web", frozenset({0})),
        SetMemoryLimit("db", 500 * MIB),
        SetCpus("db", frozenset({1})),
    )

    def work_until(fatal_step):
        steps = count()

        def die_in_time(event, arguments):
            # Each D-Bus call lies between two of these: a note before it, and one after.
            if event in ("os.rename", "os.remove") and next(steps) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die_in_time)
        backend = SystemdBackend(STATE)
        backend.attach(config)
        backend.submit(Change(writes))
        until(lambda: not backend.sample().writing)
        assert cpus("db.slice") == {1}
        backend.restore()

    for fatal_step in count():
        if not (child := os.fork()):
            try:
                work_until(fatal_step)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with closing(SystemdBackend(STATE)) as backend:
            backend.restore()
        assert settings() == before, f"killed at step {fatal_step}"
        assert (show("web.slice", "AllowedCPUs"), show("db.slice", "AllowedCPUs")) == ("", "1-7")
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert fatal_step > 20


@pytest.mark.slow
def test_a_hung_daemon_is_replaced_and_keeps_the_split(guest, before):
    guest.start_dra(three_pools(policy="static"))
    until_managed()
    split = [cpus(unit) for unit in SLICES]
    kill_dra(signal.SIGSTOP)
    until(limits_are_lifted, 60)
    until_managed()
    assert "watchdog" in guest.journal().lower()
    assert [cpus(unit) for unit in SLICES] == split
    guest.stop("dra")
    assert settings() == before


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stopped", "given up", "bad policy"])
def test_a_crash_with_no_daemon_to_follow_restores(guest, before, ending):
    changes = {"stopped": "[Service]\nRestartSec=1h", "given up": "[Unit]\nStartLimitBurst=1"}
    guest.write("/etc/systemd/system/dra.service.d/test.conf", changes.get(ending, ""))
    sh("systemctl daemon-reload")
    guest.start_dra(three_pools())
    until_managed()
    if ending == "bad policy":
        guest.policy("pools: [")
    kill_dra()
    if ending == "stopped":
        until(lambda: show("dra", "SubState") == "auto-restart", 60)
        assert is_split()
        guest.stop("dra")
    until(lambda: settings() == before, 90)


@pytest.mark.slow
def test_hold_keeps_the_split_until_a_restore_which_needs_no_policy(guest, before):
    guest.start_dra(three_pools(on_exit="hold"))
    until_managed()
    second = sh("dra run", check=False)
    assert second.returncode == 1
    assert "another dra is running" in second.stderr
    sh("systemctl restart dra")
    until_managed()
    guest.stop("web.slice")
    guest.stop("dra", "dra-release")
    sh("systemctl start web.slice")
    assert limits_are_lifted()
    assert is_split(SLICES[1:])
    guest.policy("pools: [")
    sh("dra restore")
    assert settings() == before


@pytest.mark.slow
def test_a_lost_undo_record_does_not_make_the_split_the_original(guest, before):
    guest.start_dra(three_pools())
    until_managed()
    (STATE / "undo.json").write_text("{")
    kill_dra()
    until(limits_are_lifted, 60)
    until_managed()
    guest.stop("dra")
    assert settings() == before


@pytest.mark.slow
def test_what_leaves_the_policy_is_restored(guest, before):
    guest.service("app.service", "exec sleep infinity")
    policy = three_pools()
    policy["pools"]["app"] = {"unit": "app.service"}
    guest.start_dra(policy)
    until_managed()

    del policy["pools"]["web"], policy["pools"]["app"]
    guest.policy(policy)
    sh("systemctl reload dra")
    assert memory_high("web.slice") is None
    until(lambda: not [name for name in settings() if ".service.d/" in name])
    until(lambda: cpus("web.slice") == cpus("app.service") == cpus("init.scope"))
    until(lambda: is_split(["db.slice", "batch.slice"]))

    guest.policy(policy | {"dry_run": True})
    sh("systemctl reload dra")
    until(lambda: settings() == before)

    guest.policy(three_pools())
    sh("systemctl reload dra")
    until_managed()
    sh("dra restore")
    time.sleep(3)
    assert settings() == before


@pytest.mark.slow
@pytest.mark.parametrize("exclusive", [True, False])
def test_the_recovery_in_the_manual_needs_no_python(guest, before, exclusive):
    manual = (Path(__file__).parents[2] / "docs/systemd.md").read_text()
    script = re.search(r"## Recovery without Python.*?```sh\n(.*?)```", manual, re.DOTALL)[1]
    policy = three_pools(exclusive=exclusive)
    policy["pools"]["batch"] |= {"weight": 1, "cpus": {"max": 2}}
    guest.start_dra(policy)
    until(lambda: memory_high("web.slice") and len(cpus("batch.slice")) <= 2, 90)
    until(lambda: is_split() if exclusive else weight("web.slice") > 100)
    sh("mv /opt/dra /opt/gone")
    try:
        kill_dra()
        assert memory_high("web.slice")
        sh(f"sh {guest.write('/run/recover.sh', script)}")
    finally:
        sh("mv /opt/gone /opt/dra")
    assert settings() == before
    assert not (STATE / "undo.json").exists()
