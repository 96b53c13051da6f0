import datetime
import errno
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import click
import msgspec
import pytest

from dra_daemon.cli.core_map import core_map
from dra_daemon.cli.status_view import render
from dra_daemon.service import explanations
from dra_daemon.service.listener import MAX_UNTRUSTED_CLIENTS
from dra_daemon.service.peers import Peer, solaris_peer
from dra_daemon.service.protocol import Core, Explanation, MarketReport, StatusReport, Worth
from dra_daemon.service.verdicts import verdicts
from dra_sim.rules.table import rules
from dra_sim.run import prepare
from dra_sim.scenario import file_scenario
from support.daemon import eventually

NOBODY = 65534


def connect(site):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(10)
    client.connect(str(site.runtime_dir / "control.sock"))
    return client


def send(client, data):
    with client:
        client.sendall(data)
        return json.loads(client.makefile().readline())


def test_overrides_take_effect_are_signed_and_survive_reload_and_a_kill(site):
    daemon = site.start()
    assert "pinned batch at 6 CPUs" in site.dra("pin", "batch", "--cpus", "6", SUDO_USER="ops")
    eventually(lambda: site.pool("batch")["cpus"]["count"] == 6)
    site.dra("pause", "web")
    site.dra("reload")
    pinned = daemon.await_event("pinned")
    assert pinned["by"].startswith("ops (as ")
    assert (pinned["uid"], pinned["pid"]) == (os.geteuid(), os.getpid())
    daemon.process.kill()
    daemon.wait()

    daemon = site.start()
    assert [pool["state"] for pool in site.status()["pools"]] == ["paused", "pinned"]
    assert "No move: web is paused." in site.dra("explain", "web")
    site.dra("pause")
    assert "without a pool" in site.dra("resume", "web", code=1)
    site.dra("resume")
    site.dra("unpin", "batch")
    assert site.dra("unpin") == "nothing to change\n"
    site.dra("pin", "web", "--cpus", "2", "--for", "3s")
    daemon.await_event("pin_expired")
    assert [pool["state"] for pool in site.status()["pools"]] == ["live", "live"]


def test_a_pin_on_a_paused_pool_says_that_it_waits(site):
    site.start()
    site.dra("pause", "web")
    assert "`dra resume`" in site.dra("pin", "web", "--cpus", "3")
    assert "`dra resume`" not in site.dra("pin", "batch", "--cpus", "3")


def test_status_says_why_a_waiting_pool_gets_no_more(site):
    site.write(pools={"web": {"weight": 8, "workload": {"usable_cpus": 1}}, "batch": {}})
    site.start()
    eventually(lambda: "web: waits while its CPUs are idle" in site.dra("status"))


def test_mistakes_get_one_message_and_change_nothing(site):
    site.start()
    for arguments, code, complaint in [
        (["pause", "wbe"], 1, "the pools are batch, web"),
        (["pause", "\x1b[2J"], 1, "\\x1b[2J"),
        (["unpin", "x" * 9000], 1, "too long"),
        (["pin", "web", "--cpus", "8"], 1, "pin less"),
        (["pin", "web", "--memory", "1G"], 1, "memory"),
        (["pin", "web"], 2, "--cpus"),
        (["pin", "web", "--memory", "12"], 2, "--memory"),
        (["pin", "web", "--cpus", "2", "--for", "0s"], 2, "--for"),
        (["explain", "wbe"], 1, "'web'"),
        (["explain", "--at", "25:00"], 2, "not a time"),
        (["explain", "--at", "2001-01-01 03:07"], 1, "not recording"),
    ]:
        assert complaint in site.dra(*arguments, code=code), arguments
    assert not (site.state_dir / "overrides.json").exists()
    site.config.unlink()
    assert "there is no file" in site.dra("pause", code=78)


def test_status_and_explain_show_the_daemon_and_its_past(site):
    daemon = site.start()
    move = daemon.await_event("move")
    site.dra("pause")
    report = msgspec.convert(site.status(), StatusReport)
    assert sum(pool.cpus.count for pool in report.pools) == 8
    assert daemon.await_event("started")["exclusive"] == "web, batch"
    assert report.moves[-1].event.message in site.dra("status")
    cells = click.unstyle(core_map(report, 80)[-1])
    assert cells.count("W") == report.pools[0].cpus.count
    assert cells.count("B") == report.pools[1].cpus.count
    (market,) = json.loads(site.dra("explain", "--json"))["markets"]
    assert all(worth["curve"] for worth in market["pools"])

    moment = datetime.datetime.fromtimestamp(report.moves[0].time_s - 30).isoformat()
    assert move["message"] in site.dra("explain", "web", "--at", moment)
    daemon.stop()
    assert "One more gains" in site.dra("explain", "--at", moment)

    hostile = msgspec.structs.replace(report.pools[0], name="\x1b]0;x\x07", notes=("a\nb\x1b[2J",))
    cores = tuple(Core(core // 64, (core, core + 128)) for core in range(128))
    large = msgspec.structs.replace(report, pools=(hostile,), cores=cores, host_cpus=256)
    assert click.unstyle(render(large, 80)).replace("\n", "").isprintable()
    assert max(len(click.unstyle(line)) for line in core_map(large, 80)) <= 80

    for arguments in (["status", "--config", site.config], ["--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "dra_daemon", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True).stderr
        assert "click" in imports
        assert "numpy" not in imports


def test_explain_can_list_every_rule(site):
    site.write(policy="frl")
    site.start()
    rules = json.loads(site.dra("explain", "web", "--json"))["markets"][0]["pools"][0]["rules"]
    listed, fired = site.dra("explain", "web", "--rules"), site.dra("explain", "web")
    assert len(rules) == 9
    assert all(rule["condition"] in listed for rule in rules)
    assert rules[0]["condition"] in fired
    assert rules[-1]["condition"] not in fired


def test_slow_huge_and_malformed_clients_hold_up_nobody(site):
    site.start()
    with ExitStack() as silent:
        for _ in range(20):
            silent.enter_context(connect(site)).sendall(b'{"command":')
        for data in (b"\xff\n", b"[" * 4000 + b"\n", b'{"command":"eval"}\n', b"x" * 4096):
            assert "did not understand" in send(connect(site), data)["error"]
        refused = send(connect(site), b'{"command":"pin","pool":"web","cpus":-1}\n')
        assert refused["exit_code"] == 1
        looks = site.status()["service"]["looks"]
        eventually(lambda: site.status()["service"]["looks"] > looks)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_anyone_may_read_but_only_root_may_change(site):
    site.start(umask=0o077)

    def connect_as_nobody():
        os.seteuid(NOBODY)
        try:
            return connect(site)
        finally:
            os.seteuid(0)

    assert send(connect_as_nobody(), b'{"command":"status"}\n')["answer"]["mode"] == "live"
    for command in ("pause", "resume", "unpin", "reload", "restore"):
        request = json.dumps({"command": command, "sudo_user": "root"})
        assert send(connect_as_nobody(), f"{request}\n".encode())["exit_code"] == 77
    with ExitStack() as silent:
        for _ in range(MAX_UNTRUSTED_CLIENTS + 2):
            silent.enter_context(connect_as_nobody())
        assert "paused" in send(connect(site), b'{"command":"pause"}\n')["answer"]

        # Idle connections, until the socket's queue takes no more.
        os.seteuid(NOBODY)
        try:
            with silent.enter_context(socket.socket(socket.AF_UNIX)) as client:
                assert client.connect_ex(str(site.runtime_dir / "owner.sock")) == errno.EACCES
            with suppress(BlockingIOError):
                for _ in range(600):
                    client = silent.enter_context(socket.socket(socket.AF_UNIX))
                    client.setblocking(False)
                    client.connect(str(site.runtime_dir / "control.sock"))
        finally:
            os.seteuid(0)
        assert "resumed" in site.dra("resume")
        (site.runtime_dir / "control.sock").unlink()
        assert site.status()["mode"] == "live"


def test_solaris_credentials_come_from_getpeerucred_and_are_freed():
    class Libc:
        freed = None

        def getpeerucred(self, descriptor, reference):
            reference._obj.value = 0x7000_0000_1000
            return 0 if descriptor == 5 else -1

        def ucred_geteuid(self, credentials):
            return 101

        def ucred_getpid(self, credentials):
            return 4242

        def ucred_free(self, credentials):
            self.freed = credentials.value

    libc = Libc()
    assert solaris_peer(libc, 5) == Peer(uid=101, pid=4242)
    assert libc.freed == 0x7000_0000_1000
    with pytest.raises(OSError, match="getpeerucred"):
        solaris_peer(libc, 6)


def worth(pool, held, gain, loss, state="live", waiting=0.0, change=None):
    return Worth(pool, state, held, 1, 6, 1.0, waiting, 0.1, gain, loss, change=change)


@pytest.mark.parametrize(
    ("pools", "asked", "expected"),
    [
        (
            [worth("a", 3, 0.5, 2), worth("b", 3, 0, 0.4)],
            None,
            "No move: at best, one unit is worth 0.50 to a and 0.40 to b, and moving it costs 0.20",
        ),
        ([worth("a", 3, 0.7, 2), worth("b", 3, 0, 0.4)], None, "A move from b to a pays"),
        ([worth("a", 3, 0.9, 0), worth("b", 3, 0.3, 5)], None, "A move from a to b pays"),
        (
            [worth("a", 6, 9, 9, waiting=3), worth("b", 2, 0, 0)],
            None,
            "a has tasks waiting, but may not go above 12 CPUs.",
        ),
        (
            [worth("a", 3, 0.7, 2, change=0), worth("b", 3, 0, 0.4, change=0)],
            "a",
            "a gets no more: the policy holds back, although for now one unit is worth 0.70",
        ),
        (
            [worth("a", 3, 0.5, 2, change=1), worth("b", 3, 0, 0.4, change=-1)],
            None,
            "A move from b to a is chosen, although for now",
        ),
        ([worth("a", 3, 9, 9), worth("b", 1, 0, 0)], "a", "a gets no more: limits"),
        ([worth("a", 3, 9, 9), worth("b", 3, 0, 0, "paused")], None, "no pool to trade with"),
        ([worth("a", 3, None, None), worth("b", 3, None, None)], None, "No values"),
    ],
)
def test_verdicts_name_the_best_trade_or_the_obstacle(pools, asked, expected):
    market = MarketReport("cpu", 2, tuple(pools))
    assert expected in " ".join(verdicts(Explanation(0, "live", "dra", False, ()), market, asked))


def test_a_verdict_names_a_move_exactly_when_the_policy_makes_one(site):
    said = {True: set(), False: set()}

    def explain(look):
        explanation = explanations.explanation(loop, look, (), with_curves=False)
        verdict = next(verdicts(explanation, explanation.markets[0], None))
        said[look.allocation.cpus != look.sample.holdings.cpus].add(verdict.split(" ", 1)[0])
        held_back.append("holds back" in verdict)

    held_back = []
    loop, _ = prepare(file_scenario(site.config), rules()["dra"], [explain])
    loop.run(60)
    assert said == {True: {"A"}, False: {"No"}}
    assert any(held_back)
