import time

import pytest

from dra_daemon.advice.conflicts import rival_programs
from dra_daemon.advice.discover import Discovery, discover
from dra_daemon.advice.draft import draft
from dra_daemon.advice.review import review_host
from dra_daemon.advice.sandbox import beyond_sandbox
from dra_daemon.backends.interface import Ancestor, Host, PoolFacts
from dra_daemon.backends.linux.files import Roots
from dra_daemon.errors import DraError
from dra_daemon.units import GIB
from support.linux_tree import LinuxTree, machine, write_files
from support.solaris_host import SolarisHost

POLICY = """
exclusive: true
pools:
  web: {unit: web.slice, cpus: {min: 2}, memory: {min: 2G}}
  db: {unit: db.service, cpus: {max: 25%}}
"""
SHARED = """
pools:
  web: {unit: web.slice, weight: 10}
  db: {unit: db.service}
"""


@pytest.fixture
def tree(tmp_path):
    tree = LinuxTree(tmp_path / "host")
    for path in ("init.scope", "user.slice", "web.slice", "web.slice/api.service", "system.slice"):
        tree.add_cgroup(path)
    for name in ("db", "ssh", "idle"):
        tree.add_cgroup(f"system.slice/{name}.service")
    return tree


def roots(tree):
    return Roots(tree.mount, tree.proc, tree.sysfs)


def review(config, tree, cores=8, **facts):
    pools = tuple(PoolFacts(name) for name in ("web", "db", "other"))
    host = Host(tuple(machine(cores=cores)), 16 * GIB, pools, **facts)
    return review_host(config, "systemd", host, roots(tree))


def messages(reviewed):
    return "\n".join(finding.message for finding in reviewed.findings)


def test_a_healthy_host_has_room_and_no_findings(read, tree):
    reviewed = review(read(POLICY), tree)
    assert reviewed.findings == ()
    assert reviewed.other == ("idle.service", "init.scope", "ssh.service", "user.slice")
    assert (reviewed.room.movable_cpus, reviewed.room.movable_memory_bytes) == (4, 13.5 * GIB)
    assert [pool.cpus for pool in reviewed.room.pools] == [(2, 6), (1, 2), (1, 5)]


def test_a_small_host_is_advised_to_share_and_then_has_a_fence_to_move(read, tree):
    assert "without `exclusive`" in messages(review(read(POLICY), tree, cores=4))
    reviewed = review(read(SHARED.replace("10", "10, cpus: {min: 1}")), tree, cores=4)
    assert (reviewed.findings, reviewed.room.fence_cpus) == ((), 2)
    assert [pool.cpus for pool in reviewed.room.pools[:2]] == [(1, 4), (0, 3)]


def test_no_advice_on_room_while_every_pool_is_absent(read, tree):
    host = Host(tuple(machine(cores=8)), 16 * GIB, (PoolFacts("other"),))
    findings = review_host(read(POLICY), "systemd", host, roots(tree)).findings
    assert [finding.level for finding in findings] == ["note", "note"]


def test_fixed_sizes_leave_nothing_to_move(read, tree):
    fixed = POLICY.replace("{min: 2}", "{min: 2, max: 2}").replace("25%", "1")
    assert review(read(fixed), tree).room.movable_cpus == 0


def test_what_the_host_lacks_is_passed_on(read, tree):
    config = read(POLICY + "  late: {unit: late.slice, optional: true}")
    text = messages(review(config, tree, lacks=("PSI is off.",)))
    assert "PSI is off." in text
    assert "Pool late is not here" in text


def test_what_the_unit_may_not_reach(read, tree):
    extra = "  q: {unit: q.slice, backlog: {url: 'http://%s/', metric: m}}\nstate_dir: %s"
    assert "dra.service" not in messages(
        review(read(POLICY + extra % ("[::1]:80", "/run/x")), tree)
    )
    text = messages(review(read(POLICY + extra % ("queue.example", "/home/dra")), tree))
    assert "not queue.example" in text
    assert "may not write to /home/dra" in text


def test_quotas_above_and_inside_pools(read, tree):
    write_files(tree.folder("system.slice"), {"cpu.max": "150000 100000"})
    write_files(tree.folder("web.slice"), {"cpu.max": "max 100000"})
    write_files(tree.folder("web.slice/api.service"), {"cpu.max": "50000 100000"})
    text = messages(review(read(POLICY), tree))
    assert "Pool db:" not in text  # Its two CPUs at most are both needed for 150%.
    assert "Pool web: /web.slice/api.service has a CPU quota of 50%," in text
    text = messages(review(read(POLICY.replace("25%", "3")), tree))
    assert "Pool db: /system.slice has a CPU quota of 150%," in text
    assert "Set `cpus.max` to 2" in text
    assert review(read(SHARED), tree).findings == ()


def test_only_threads_narrower_than_their_cpuset_are_pinned(read, tree):
    tree.add_cgroup("web.slice/api.service", cpus=range(4))
    write_files(tree.folder("web.slice/api.service"), {"cgroup.threads": "10\n11\n12"})
    for thread, cpus in ((10, "0-3"), (11, "2")):
        files = {"status": f"Name:\tnginx\nCpus_allowed_list:\t{cpus}", "comm": "nginx"}
        write_files(tree.proc / str(thread), files)
    text = messages(review(read(POLICY), tree))
    assert "Pool web has pinned threads (1), such as nginx (11) on CPUs 2." in text


@pytest.mark.parametrize(
    ("manager", "manages_memory", "expected"),
    [
        ("static", True, ["tuned", "numad", "systemd-oomd", "kubelet"]),
        ("none", False, ["tuned", "numad"]),
    ],
)
def test_rival_programs(tree, write, manager, manages_memory, expected):
    for pid, name in enumerate(("bash", "tuned", "numad", "kubelet", "systemd-oomd")):
        write_files(tree.proc / str(pid), {"comm": name})
    state = write(f'{{"policyName":"{manager}","defaultCpuSet":""}}', "state")
    findings = rival_programs(tree.proc, manages_memory, state)
    assert [finding.message.split()[0] for finding in findings] == expected


def test_equal_weights_leave_nothing_to_move_unless_some_hour_differs(read, tree):
    equal = SHARED.replace("10", "1")
    assert "equal weights, so there is no fence to move" in messages(review(read(equal), tree))
    advised = equal + "  other: {weight: 0.5}"
    nightly = equal.replace("db.service", "db.service, schedule: [{from: 22:00, weight: 2}]")
    for policy in (SHARED, advised, nightly):
        assert review(read(policy), tree, cores=2).findings == ()


@pytest.mark.parametrize(
    ("web", "db", "is_comparable"),
    [
        ([], ["system.slice"], True),
        (["system.slice"], ["system.slice", "system-db.slice"], True),
        (["machine.slice"], ["system.slice"], False),
    ],
)
def test_weights_do_not_compare_across_two_ancestors(read, tree, web, db, is_comparable):
    pools = tuple(
        PoolFacts(name, ancestors=tuple(map(Ancestor, path)), can_weigh=True)
        for name, path in (("web", web), ("db", db))
    )
    host = Host(tuple(machine()), GIB, pools)
    text = messages(review_host(read(SHARED), "systemd", host, roots(tree)))
    assert ("web lies in machine.slice, and db in system.slice" in text) != is_comparable


def test_a_service_that_only_starts_instances_is_told_from_them(read, tree):
    for path in ("system-postgresql.slice", "system-postgresql.slice/postgresql@15-main.service"):
        tree.add_cgroup(f"system.slice/{path}")
    text = messages(review(read(SHARED.replace("db.service", "postgresql.service")), tree))
    assert "Write `unit: system-postgresql.slice`" in text
    advised = SHARED.replace("db.service", "system-postgresql.slice")
    assert review(read(advised), tree).findings == ()


def test_advice_on_the_sandbox_ends_once_it_is_followed(read, tmp_path):
    config = read(SHARED + "state_dir: /srv/dra\nmetrics: {port: 9745, address: 0.0.0.0}")
    assert len([*beyond_sandbox(config, tmp_path)]) == 2
    drop_ins = {
        "system/dra.service.d/override.conf": "[Service]\nReadWritePaths=/srv",
        "system.control/dra.service.d/50-IPAddressAllow.conf": "[Service]\nIPAddressAllow=10.0.0.1",
    }
    write_files(tmp_path, drop_ins)
    assert not [*beyond_sandbox(config, tmp_path)]


def test_init_finds_idle_workloads_too_and_ranks_them(read, write, tree):
    services = {
        "nginx.service": {},
        "shop.service": {},
        "crunch.service": {},
        "system-postgresql.slice": {"anon_bytes": GIB},
        "redis-server.service": {"anon_bytes": 7 * GIB},
        "postgresql-backup.service": {},
        "rsyslog.service": {"cache_bytes": GIB},
    }
    for unit, memory in services.items():
        tree.add_cgroup(f"system.slice/{unit}", **memory)
    tree.add_cgroup("system.slice/mysql.service")
    write_files(tree.folder("system.slice/mysql.service"), {"cgroup.events": "populated 0"})

    def work(seconds):
        tree.use_cpu("system.slice/crunch.service", 2 * seconds)
        tree.use_cpu("system.slice/ssh.service", seconds)

    text = draft(discover(roots(tree), work, write("", "units/shop.service").parent))
    config = read(text)
    assert config.dry_run
    assert {name: pool.weight for name, pool in config.pools.items()} == {
        **dict.fromkeys(("web", "db", "nginx", "shop", "crunch", "postgresql", "redis-server"), 10),
        "user": 3,
        "postgresql-backup": 1,
    }
    least = {name: pool.memory.min.value for name, pool in config.pools.items() if pool.memory}
    assert (least.keys(), least["postgresql"]) == ({"db", "postgresql", "redis-server"}, 2 * GIB)
    assert sum(least.values()) <= 8 * GIB
    assert "rsyslog" in read(text.replace("# rsyslog:", "rsyslog:")).pools


def test_init_writes_any_cgroup_name_as_text(read, tmp_path):
    tree = LinuxTree(tmp_path / "host")
    paths = ["/a: b #c", "/a-b-c", "/null", "/other", "/é'\"\\"]
    for path in paths:
        tree.add_cgroup(path)
    config = read(draft(discover(roots(tree), lambda _: None)))
    assert sorted(pool.cgroup for pool in config.pools.values()) == sorted(paths)


def test_init_on_an_empty_host_still_writes_a_valid_policy(read):
    assert read(draft(Discovery([]))).pools["users"].optional


def test_init_finds_processor_sets(read, tmp_path, monkeypatch):
    psets = {"pset_default": [0], "batch_set": [1], "web_set": [2], "SUNWtmp_zone": [3]}
    host = SolarisHost(tmp_path / "bin", psets)
    monkeypatch.setenv("PATH", str(host.bin))
    host.set("psets", "web_set", threads=4)
    found = discover(Roots(), lambda _: time.sleep(0.1))
    pools = read(draft(found)).pools
    assert [(name, pool.pset) for name, pool in pools.items()] == [
        ("web", "web_set"),
        ("batch", "batch_set"),
    ]
    host.set(enabled=False)
    with pytest.raises(DraError, match="pooladm -e"):
        discover(Roots())


def test_init_needs_no_proc_but_says_when_it_sees_no_cpus(tree, tmp_path):
    absent = tmp_path / "absent"
    found = discover(Roots(tree.mount, absent, tree.sysfs), lambda _: None)
    assert (len(found.candidates), found.memory_bytes) == (4, 0)
    with pytest.raises(DraError, match="shows no CPUs"):
        discover(Roots(tree.mount, absent, absent))
