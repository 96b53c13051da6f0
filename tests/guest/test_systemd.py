"""What an operator does with dra on a systemd host, and what must come of it."""

import json
import re
import time
from pathlib import Path

import pytest

from support.guest import (
    MIB,
    SLICES,
    cgroup_of,
    counter,
    cpus,
    disjoint,
    is_managed,
    is_split,
    memory_high,
    oom_kills,
    settings,
    sh,
    show,
    spin,
    three_pools,
    until,
)

RESPONSE_S = 3


def test_cpus_follow_load_and_policy_and_a_stop_puts_everything_back(guest):
    guest.slices(*SLICES)
    sh("systemctl set-property --runtime db.slice AllowedCPUs=1-6 MemoryHigh=900M")
    before = settings()
    policy = three_pools()
    guest.start_dra(policy)
    until(is_managed)

    for unit in ("web.slice", "batch.slice"):
        assert len(cpus(unit)) <= 2
        load = guest.burn(unit, 6)
        took_s = until(lambda unit=unit: len(cpus(unit)) >= 4 and is_split(), RESPONSE_S)
        print(f"{unit} had its CPUs after {took_s:.2f} s")
        guest.stop(load)
    moves = guest.events("move")
    assert ("cpu", "web", "batch") in {(m["resource"], m["from"], m["to"]) for m in moves}
    assert all(move["reason"] and int(move["units"]) > 0 for move in moves)
    assert memory_high("db.slice") <= 900 * MIB

    policy["pools"]["db"]["cpus"] = {"min": 4}
    guest.policy(policy)
    sh("systemctl reload dra")
    until(lambda: len(cpus("db.slice")) >= 4 and is_split(), RESPONSE_S)

    policy["pools"]["db"]["unit"] = "dbb.slice"
    guest.policy(policy)
    assert sh("systemctl reload dra", check=False).returncode != 0
    assert "Did you mean 'db.slice'?" in guest.events("reload_failed")[0]["message"]
    assert show("dra", "ActiveState") == "active"
    assert len(cpus("db.slice")) >= 4

    guest.stop("dra")
    assert settings() == before
    assert show("db.slice", "AllowedCPUs") == "1-6"
    assert show("web.slice", "NeedDaemonReload") == "no"


def test_a_service_inside_system_slice_has_cpus_of_its_own(guest):
    guest.slices("batch.slice")
    go = Path("/run/go")
    guest.service("db.service", f"until [ -e {go} ]; do sleep 0.1; done; {spin(6)}")
    guest.write("/etc/systemd/system/batch.slice.d/override.conf", "[Slice]\nAllowedCPUs=0-6\n")
    sh("systemctl daemon-reload")
    before = settings()
    pools = {"db": {"unit": "db.service", "weight": 4}, "batch": {"unit": "batch.slice"}}
    guest.start_dra({"exclusive": True, "pools": pools})
    units = ("db.service", "batch.slice")
    until(lambda: is_split(units))
    assert len(cpus("db.service")) <= 3

    guest.write(go, "")
    until(lambda: len(cpus("db.service")) >= 5 and is_split(units), RESPONSE_S)
    assert cpus("system.slice") == set(range(8))
    go.unlink()
    sh("systemctl restart db.service")

    late = guest.run("exec sleep infinity")
    until(lambda: disjoint(*units, late), RESPONSE_S)

    # With dra held still, only what it wrote beforehand can keep the reload from widening batch.
    sh("systemctl kill -s STOP dra")
    given = cpus("batch.slice")
    sh("systemctl daemon-reload")
    assert cpus("batch.slice") == given
    sh("systemctl kill -s CONT dra")

    guest.write("/etc/systemd/system/db.service.d/override.conf", "[Service]\nAllowedCPUs=0-7\n")
    sh("systemctl daemon-reload")
    until(lambda: is_split(units), 5)
    assert not guest.events("stood_down")
    guest.stop("dra")
    assert settings() == before


def test_a_growing_pool_gets_memory_from_an_idle_one(guest):
    guest.slices(*SLICES)
    guest.start_dra(three_pools(reserve={"memory": "256MiB"}))
    until(is_managed)
    kills, idle_limit, wanted = oom_kills(), memory_high("db.slice"), 1000 * MIB
    assert memory_high("web.slice") < wanted
    grow = f"held = [b'x' * {20 * MIB} for _ in range(50)]; print(flush=True); input()"
    guest.run(f'sleep infinity | python3 -c "{grow}" >/run/grown', "web.slice")
    until(lambda: Path("/run/grown").exists() and Path("/run/grown").read_text(), 60)
    assert counter("web.slice", "memory.stat", "anon") >= wanted - 20 * MIB
    until(lambda: memory_high("web.slice") > wanted and memory_high("db.slice") < idle_limit)
    assert oom_kills() == kills
    assert (cgroup_of("web.slice") / "memory.max").read_text() == "max\n"
    assert ("memory", "db", "web") in {
        (move["resource"], move["from"], move["to"]) for move in guest.events("move")
    }


@pytest.mark.slow
def test_a_stop_draws_no_complaint_from_systemd(guest):
    guest.slices(*SLICES)
    guest.run("exec sleep infinity", "web.slice")
    guest.start_dra(three_pools())
    until(is_managed)
    since = f"@{time.time():.6f}"
    guest.stop("dra")
    assert sh(f"journalctl --sync; journalctl -q -p warning _PID=1 --since {since}") == ""
    assert {show(unit, "AllowedCPUs") for unit in ("web.slice", "init.scope")} == {""}


def test_a_dry_run_changes_nothing_and_needs_no_root(guest):
    guest.slices(*SLICES)
    before = settings()
    guest.start_dra(three_pools(dry_run=True))
    plain = guest.run("exec dra run --duration 60s 2>/var/lib/plain/log", User="nobody",
                      StateDirectory="plain")  # fmt: skip

    def logged(event):
        log = Path("/var/lib/plain/log")
        lines = log.read_text().splitlines() if log.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    until(lambda: logged("split"), 60)
    guest.burn("web.slice", 12)
    until(lambda: any(move["to"] == "web" and move["dry_run"] for move in logged("move")))
    until(lambda: any(move["to"] == "web" for move in guest.events("move")))
    assert show(plain, "ActiveState") == "active"
    assert settings() == before
    assert not Path("/var/lib/dra/undo.json").exists()


def test_every_feature_works_in_the_sandbox(guest):
    guest.slices(*SLICES)
    sh("install -d -o nobody -m 700 /var/lib/prometheus/node-exporter /srv/app")
    guest.run("umask 77; while :; do echo 3 >/srv/app/queue; sleep 1; done", User="nobody")
    guest.run("exec busybox httpd -f -p 127.0.0.1:8080 -h /srv/app")
    textfile = Path("/var/lib/prometheus/node-exporter/dra.prom")
    policy = three_pools(metrics={"port": 9900, "textfile": str(textfile)})
    policy["pools"]["web"]["backlog"] = {"file": "/srv/app/queue"}
    policy["pools"]["db"]["backlog"] = {"url": "http://127.0.0.1:8080/queue"}
    guest.start_dra(policy)
    until(lambda: is_managed() and textfile.exists())
    assert 'pool="web"' in sh("busybox wget -qO- http://127.0.0.1:9900/metrics")
    status = json.loads(sh("setpriv --reuid nobody dra status --json"))
    assert [pool["backlog"] for pool in status["pools"]] == [3, 3, None, None]

    opened = [path.resolve() for path in Path(f"/proc/{show('dra', 'MainPID')}/fd").iterdir()]
    assert cgroup_of("web.slice") / "memory.pressure" in opened
    # One for each pool whose memory is managed. Those for CPUs come only once the loop wants them.
    assert sh("grep -lx psimon /proc/[0-9]*/comm").count("comm") >= 2
    exposure = re.search(r"exposure level.*: ([\d.]+)", sh("systemd-analyze security dra"))
    print(f"exposure: {exposure[1]}")
    assert float(exposure[1]) <= 2.1
    assert not [event for event in guest.events() if int(event["priority"]) <= 4]


@pytest.mark.slow
def test_direct_cgroup_writes_work_in_the_sandbox(guest):
    unit = guest.run(
        'cd "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"; mkdir self a b; '
        "echo $$ >self/cgroup.procs; echo +cpuset +memory >cgroup.subtree_control; "
        "exec sleep infinity",
        Delegate="yes",
        User="nobody",
    )
    folder = cgroup_of(unit)
    until((folder / "b/cpuset.cpus").exists)
    pools = {name: {"cgroup": f"/system.slice/{unit}/{name}"} for name in "ab"}
    guest.start_dra({"exclusive": True, "pools": pools})
    until(lambda: disjoint(folder / "a", folder / "b"))
    guest.stop("dra")
    assert cpus(folder / "a") == set(range(8))


@pytest.mark.slow
def test_units_that_cannot_be_pools_are_refused_with_the_fix(guest):
    guest.slices("web.slice")
    guest.service("app.service", "exec sleep infinity", Slice="web.slice")
    guest.service("idle.service", "exec sleep infinity", start=False, Slice="web.slice")
    sh("ln -sf app.service /etc/systemd/system/alias.service; systemctl daemon-reload")
    before = settings()
    for units, fix in [
        (["wbe.slice"], "Did you mean 'web.slice'?"),
        (["ap.service"], "Did you mean 'app.service'?"),
        (["web.slice", "app.service"], "runs inside web.slice"),
        (["web.slice", "idle.service"], "runs inside web.slice"),
        (["app.service", "alias.service"], "already the pool"),
    ]:
        guest.policy({"pools": {f"p{row}": {"unit": unit} for row, unit in enumerate(units)}})
        result = sh("dra check", check=False)
        assert result.returncode == 78
        assert fix in result.stderr
        assert re.search(r"dra\.yaml:\d+", result.stderr)
    assert sh("systemctl start dra", check=False).returncode != 0
    time.sleep(2)
    assert (show("dra", "ActiveState"), show("dra", "NRestarts")) == ("failed", "0")
    assert settings() == before


@pytest.mark.slow
def test_pools_with_cpus_off_or_in_dry_run_are_not_written_to(guest):
    guest.slices(*SLICES)
    policy = three_pools()
    policy["pools"]["web"]["dry_run"] = True
    policy["pools"]["db"]["cpus"] = "off"
    guest.start_dra(policy)
    until(lambda: is_split(["batch.slice"]) and memory_high("db.slice"))
    assert cpus("web.slice") == cpus("db.slice") == set(range(8))
    assert not [name for name in settings() if "web.slice" in name]


@pytest.mark.slow
def test_a_calm_host_costs_no_calls_and_a_move_one_for_each_pool(guest):
    guest.slices(*SLICES)
    policy = three_pools(policy="static")
    for name, count in (("web", 2), ("db", 2), ("batch", 3)):
        policy["pools"][name] = {"unit": f"{name}.slice", "cpus": {"min": count, "max": count}}
    guest.start_dra(policy)
    until(is_split)
    guest.run("exec dbus-monitor --system destination=org.freedesktop.systemd1 >/run/calls")
    until(lambda: Path("/run/calls").exists() and Path("/run/calls").read_text())
    time.sleep(1)
    start = len(Path("/run/calls").read_text())

    def calls():
        return re.findall(r"method call .* member=(\w+)", Path("/run/calls").read_text()[start:])

    time.sleep(12)
    assert calls() == []
    policy["pools"]["web"]["cpus"], policy["pools"]["db"]["cpus"] = {"min": 3}, {"max": 1}
    guest.policy(policy)
    sh("dra reload")
    until(lambda: len(cpus("web.slice")) == 3)
    time.sleep(2)
    assert [call for call in calls() if not call.startswith(("Get", "List"))] == [
        "SetUnitProperties"
    ] * 2
