"""A pool that needs memory gets it, whichever of the services that dra talks to has stalled."""

import os
import signal
import socket
import time
from contextlib import contextmanager, suppress

import pytest

from support.guest import (
    CGROUPS,
    MIB,
    SLICES,
    is_managed,
    memory_high,
    settings,
    sh,
    show,
    stopped,
    three_pools,
    until,
)
from support.guest_memory import Load, limit, stalled_s

pytestmark = pytest.mark.slow
HEAP = 1120
JOURNAL = "/run/systemd/journal/socket"


@contextmanager
def frozen_manager():
    """PID 1 ignores SIGSTOP."""
    switch = CGROUPS / "init.scope/cgroup.freeze"
    switch.write_text("1")
    try:
        yield
    finally:
        switch.write_text("0")


@contextmanager
def blocked_journal():
    with stopped("systemd-journald"):
        full = False
        while not full:  # Each sender also has a limit of its own.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                full = True
                with suppress(BlockingIOError):
                    while sender.sendto(b"MESSAGE=.\n", socket.MSG_DONTWAIT, JOURNAL):
                        full = False
        yield


STALLS = {"bus": lambda: stopped("dbus"), "manager": frozen_manager, "journal": blocked_journal}


@pytest.fixture
def before(guest):
    """The settings before dra, which has now given web much less than it is about to need."""
    guest.slices(*SLICES)
    original = settings()
    guest.start_dra(three_pools())
    until(is_managed)
    assert limit("web") < HEAP - 300
    return original


@contextmanager
def growing_freely(guest, stall):
    """Enters once web's heap has outgrown its first limit, and ends when it is complete."""
    heap, first = Load(guest, "web", f"heap {HEAP} 100"), limit("web")
    with STALLS[stall]():
        assert heap.done < first - 200
        until(lambda: heap.done > first)
        yield
        until(lambda: heap.done == HEAP)
        print(f"stalled for {stalled_s('web'):.2f} s")
        assert stalled_s("web") < 2


def assert_all_is_put_right(guest, before):
    until(lambda: show("web.slice", "MemoryHigh") == str(memory_high("web.slice")), 60)
    until(lambda: limit("web") + limit("db") < 2048 - 512)
    assert limit("web") > HEAP
    assert show("dra", "NRestarts") == "0"
    assert not guest.events("stood_down")
    assert "too little of that can be freed" not in guest.journal()
    guest.stop("dra")
    assert settings() == before


@pytest.mark.parametrize("stall", STALLS)
def test_a_growing_pool_is_not_held_up(guest, before, stall):
    with growing_freely(guest, stall):
        pass
    assert_all_is_put_right(guest, before)
    assert guest.events("move")


def test_a_growing_pool_is_not_held_up_by_a_change_of_host_during_a_stall(guest, before):
    with growing_freely(guest, "bus"):
        sh("systemctl stop batch.slice")  # As root, systemctl does without the bus.
    assert_all_is_put_right(guest, before)


def test_a_raise_outlasts_systemds_older_value(guest, before):
    heap = Load(guest, "web", f"heap {HEAP} 100")
    with stopped("dbus"):
        until(lambda: heap.done == HEAP)
        assert int(show("web.slice", "MemoryHigh")) < HEAP * MIB
        sh("systemctl daemon-reload")
        until(lambda: limit("web") > HEAP, 2)
        time.sleep(12)  # Long enough for the call that reports the raise to fail.
        sh(f"dra pin web --memory {HEAP + 112}MiB")  # A cut of the limit that systemd has not seen.
    until(lambda: limit("web") == HEAP + 112, 60)
    assert_all_is_put_right(guest, before)


def test_a_limit_that_systemd_never_heard_of_is_lifted_after_a_kill(guest, before):
    heap = Load(guest, "web", f"heap {HEAP} 100")
    with stopped("dbus"):
        until(lambda: heap.done == HEAP)
        os.kill(int(show("dra", "MainPID")), signal.SIGKILL)
        until(lambda: not limit("web") and not limit("db"), 15)
    until(lambda: show("dra", "ActiveState") == "active" and is_managed(), 90)
    assert not guest.events("stood_down")
    guest.stop("dra")
    assert settings() == before
