"""What is particular to Solaris, against the stand-in commands."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_daemon.backends.interface import SetCpus, SetMemoryLimit, ShrinkMemory
from dra_daemon.backends.solaris.psets import Pset, owners, plan_transfers
from dra_daemon.control.loop import Loop
from dra_daemon.errors import PolicyKeyError
from dra_daemon.units import GIB, MIB
from support.contract_test import apply, run_until, sample_until
from support.solaris_tools import POOLD, RCAP
from support.stages import SolarisStage

CPUS_ONLY = {"pool_keys": {}}
TO_WEB = SetCpus("batch", frozenset({6, 7})), SetCpus("web", frozenset({2, 3, 4, 5}))
WITHOUT_LINUX = """
import os, select, socket, sys
for name in ("jeepney", "systemd", "dra_daemon.backends.linux", "dra_daemon.backends.systemd"):
    sys.modules[name] = None
import psutil  # Its Linux build needs what follows; its SunOS build does not.
for module, names in (
    (os, "sched_getaffinity eventfd pidfd_open listxattr getxattr memfd_create O_PATH O_TMPFILE"),
    (select, "epoll"),
    (socket, "SO_PEERCRED SO_PASSCRED AF_NETLINK"),
):
    for name in names.split():
        delattr(module, name)
import selectors
selectors.DefaultSelector = selectors.PollSelector
from dra_daemon.cli import main
main()
"""


@pytest.fixture
def stage(tmp_path, monkeypatch):
    with closing(SolarisStage(tmp_path, monkeypatch)) as stage:
        yield stage


def test_a_move_is_one_transfer_by_id(stage):
    backend, _ = stage.attach(**CPUS_ONLY)
    assert not apply(backend, *TO_WEB)[1]
    assert stage.host.state["writes"] == [
        ["poolcfg", "-d", "-c", "transfer to pset web_set ( cpu 5 )"]
    ]


def test_the_loop_keeps_to_bounds_pins_and_other_peoples_sets(stage):
    host = stage.host
    host.set("psets", "web_set", max=4)
    host.set("cpus", 7, pinned=True)
    host.set("psets", oracle_set={**host.state["psets"]["web_set"], "id": 9})
    host.set("cpus", 1, pset="oracle_set")
    stage.load("web", 9)
    looks = []
    loop = Loop(stage.open(), stage.config(**CPUS_ONLY, interval="200ms"), observers=[looks.append])
    run_until(loop, lambda: len(stage.cpus("web")) == 4)
    loop.run(0.3)
    assert 7 in stage.cpus("batch")
    assert host.cpus("oracle_set") == {1}
    assert not [failure for look in looks for failure in look.sample.failures]


def test_the_host_shows_cores_and_bounds_in_online_cpus(tmp_path, monkeypatch):
    with closing(SolarisStage(tmp_path, monkeypatch, threads_per_core=2)) as stage:
        stage.host.set("psets", "web_set", min=3, max=5)
        stage.host.set("cpus", 4, status="off-line")
        stage.host.set("cpus", 5, status="no-intr")
        host = stage.open().inspect(stage.config(**CPUS_ONLY))
    assert {cpu.id: cpu.core for cpu in host.cpus} == {0: 0, 1: 0, 2: 2, 3: 2, 5: 5, 6: 6, 7: 6}
    assert (host.pools[0].min_cpus, host.pools[0].max_cpus) == (2, 4)


def test_a_pool_may_be_the_default_set(stage):
    pools = {"web": {"pset": "web_set"}, "rest": {"pset": "pset_default"}}
    stage.keys = {"pools": pools, "interval": "200ms"}
    stage.load("web", 9)
    stage.host.set("cpus", 5, pset="pset_default")
    loop = Loop(stage.open(), stage.config())
    run_until(loop, lambda: len(stage.cpus("web")) == 4)
    assert [pool.name for pool in loop.host.pools] == ["web", "rest"]
    run_until(loop, lambda: loop.last.sample.holdings == loop.last.allocation)
    assert 0 in stage.host.cpus("pset_default") - loop.last.allocation.cpus[1]


def test_while_poold_runs_dra_only_observes(stage):
    backend, host = stage.attach(**CPUS_ONLY)
    assert host.observe_only is None
    stage.host.set("services", **{POOLD: "online"})
    assert "poold" in apply(backend, *TO_WEB)[1][0].cause
    sample_until(backend, lambda sample: sample.host_changed)
    assert "svcadm disable" in backend.attach(stage.config(**CPUS_ONLY)).observe_only
    assert not stage.host.state["writes"]


def test_a_poolcfg_that_hangs_times_out(stage):
    stage.timeout_s = 1.5
    backend, _ = stage.attach(**CPUS_ONLY)
    stage.host.set(hanging=["poolcfg"])
    assert apply(backend, *TO_WEB)[1][0].cause == "poolcfg gave no answer in 1.5 s"


def test_when_pools_are_turned_off_dra_says_so_once_and_carries_on(stage):
    backend, host = stage.attach(**CPUS_ONLY)
    stage.host.set(enabled=False)
    first = sample_until(backend, lambda sample: sample.events)[-1]
    assert "Facility is not active" in first.events[0].message
    assert not backend.sample().events
    assert backend.attach(stage.config(**CPUS_ONLY)) == host
    with pytest.raises(PolicyKeyError, match="pooladm -e"):
        backend.inspect(stage.config())


def test_without_run_queues_waiting_comes_from_poolstat(stage):
    stage.host.set(pset_kstats=False)
    stage.load("web", 12)
    backend, host = stage.attach(**CPUS_ONLY)
    assert "poolstat" in host.lacks[0]
    sample = sample_until(backend, lambda sample: sample.cpu_busy[0] == 3)[-1]
    assert sample.cpu_waiting.tolist() == [9, 0, 0]


def test_a_set_that_someone_else_changes_is_left_to_them(stage):
    backend, _ = stage.attach()
    assert not apply(backend, *TO_WEB, SetMemoryLimit("web", GIB))[1]
    stage.host.set("cpus", 1, pset="web_set")
    sample_until(backend, lambda sample: sample.host_changed)
    web, batch, _ = backend.attach(stage.config()).pools
    assert (web.stood_down, batch.stood_down) == ("something else gave web_set CPUs 1-5", None)
    assert stage.memory_limit("web") is None
    backend.restore()
    assert stage.cpus("web") == {1, 2, 3, 4, 5}


def test_caps_keep_other_attributes_and_a_projects_is_restored_after_a_reboot(stage):
    stage.host.add("projects", "batch", rss=300 * MIB, cap=2 * GIB)
    backend, host = stage.attach()
    assert (host.pools[1].memory_ceiling_bytes, host.memory_pace_s) == (2 * GIB, 15)
    assert not apply(backend, SetMemoryLimit("batch", GIB), SetMemoryLimit("web", GIB))[1]
    project = stage.host.state["projects"]["batch"]
    assert (project["enforced"], project["attributes"]) == (GIB, ["project.pool=batch"])
    assert "too much" in apply(backend, shrinks=(ShrinkMemory("batch", 200 * MIB),))[1][0].cause
    backend.close()
    stage.host.set(boot_time=1_800_000_000)
    stage.host.set("zones", "web", cap=3 * GIB)
    stage.open().restore()
    assert (stage.memory_limit("web"), stage.memory_limit("batch")) == (3 * GIB, 2 * GIB)


def test_paging_shows_as_a_stall_and_another_writers_cap_stays(stage):
    stage.host.add("projects", "batch", rss=300 * MIB, cap=2 * GIB)
    backend, _ = stage.attach()
    assert not apply(backend, SetMemoryLimit("batch", GIB))[1]
    stage.host.set("projects", "batch", paged=50 * MIB, rss=600 * MIB, cap=512 * MIB)
    samples = sample_until(backend, lambda sample: sample.events)
    assert samples[-1].events[0].name == "stood_down"
    assert samples[-1].memory.waiting.tolist() == [0, 1, 0]
    backend.restore()
    assert stage.memory_limit("batch") == 512 * MIB


def test_a_zone_that_boots_later_brings_its_own_original(stage):
    with stage.host.edit() as state:
        del state["zones"]["web"]
    backend, _ = stage.attach(["web"])
    assert not backend.sample().measured[0]
    stage.host.add("zones", "web", cap=2 * GIB)
    sample_until(backend, lambda sample: sample.host_changed)
    web = backend.attach(stage.config(["web"])).pools[0]
    assert (web.stood_down, web.memory_ceiling_bytes) == (None, 2 * GIB)
    assert not apply(backend, SetMemoryLimit("web", GIB))[1]
    backend.restore()
    assert stage.memory_limit("web") == 2 * GIB


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        ({"pset": "wb_set"}, "pools.web.pset: .*Did you mean 'web_set'"),
        ({"pset": "web_set", "memory": {}}, "pools.web.memory: .*`zone: NAME`"),
        ({"pset": "web_set", "memory": {}, "zone": "x"}, "pools.web.zone: .*zoneadm list"),
        ({"pset": "web_set", "cpus": {"min": 5}}, "pools.web.cpus.min: web_set has pset.max 4"),
        ({"pset": "web_set", "cpus": {"max": 1}}, "pools.web.cpus.max: web_set has pset.min 2"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(stage, pool, message):
    stage.host.set("psets", "web_set", min=2, max=4)
    stage.keys = {"pools": {"web": pool}}
    with pytest.raises(PolicyKeyError, match=message):
        stage.open().inspect(stage.config())


def test_a_local_zone_and_a_stopped_rcapd_are_reported(stage):
    stage.host.set(zonename="web")
    stage.host.set("services", **{RCAP: "disabled"})
    host = stage.open().inspect(stage.config())
    assert "global zone" in host.observe_only
    assert "rcapadm -E" in host.lacks[0]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.data())
def test_whatever_legal_moves_did_can_be_undone_by_legal_moves(data):
    names = ["pset_default", "a", "b", "c"]
    home = dict(enumerate(names + data.draw(st.lists(st.sampled_from(names), max_size=4))))
    sizes = {name: list(home.values()).count(name) for name in names}
    least = {name: data.draw(st.integers(1, sizes[name])) for name in names}
    most = {name: sizes[name] + data.draw(st.integers(0, 2)) for name in names} | {names[0]: 99}
    owner = dict(home)

    def move(cpu, to):
        held = list(owner.values())
        legal = held.count(owner[cpu]) > least[owner[cpu]] and held.count(to) < most[to]
        owner[cpu] = to if legal else owner[cpu]
        return legal

    moves = st.tuples(st.sampled_from(sorted(home)), st.sampled_from(names))
    for cpu, to in data.draw(st.lists(moves, min_size=20, max_size=40)):
        move(cpu, to)
    psets = {
        name: Pset(0, least[name], most[name], frozenset(c for c in owner if owner[c] == name))
        for name in names
    }
    wanted = {cpu: name for cpu, name in home.items() if owners(psets)[cpu] != name}
    assert all(move(cpu, to) for cpu, to in plan_transfers(psets, wanted, names))
    assert owner == home


def test_sets_at_their_minimums_swap_cpus_through_a_loan():
    psets = {
        "pset_default": Pset(-1, 1, 9, frozenset({1})),
        "a": Pset(1, 1, 2, frozenset({0})),
        "lender": Pset(2, 1, 3, frozenset({2, 3})),
    }
    plan = plan_transfers(psets, {0: "pset_default", 1: "a"}, ["lender"])
    assert plan == [(2, "a"), (0, "pset_default"), (1, "a"), (2, "lender")]


def test_dra_runs_and_restores_with_nothing_of_linux(stage):
    stage.load("web", 9)
    before = stage.settings()
    policy = stage.policy(**CPUS_ONLY)
    command = [sys.executable, "-c", WITHOUT_LINUX, "run", "--config", policy, "--duration", "2.5s"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert "error" not in {json.loads(line)["level"] for line in done.stderr.splitlines()}
    assert "transfer to pset web_set" in stage.host.state["writes"][0][-1]
    assert stage.settings() == before


def test_the_manifest_calls_methods_that_the_script_has():
    folder = Path(__file__).parents[2] / "deploy/smf"
    methods = ElementTree.parse(folder / "dra.xml").findall("service/exec_method")
    assert {method.get("name") for method in methods} == {"start", "stop", "refresh"}
    for method in methods:
        script, action, *_ = method.get("exec").split()
        assert f"\n{action})\n" in (folder / Path(script).name).read_text()
    subprocess.run(["sh", "-n", folder / "svc-dra"], check=True)
