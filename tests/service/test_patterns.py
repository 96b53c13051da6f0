import pytest

from dra_daemon.config.load import load
from dra_daemon.errors import InputError
from dra_daemon.service.matches import Matches
from support.linux_tree import LinuxTree

POLICY = """
pools:
  vip: {unit: tenant-vip-db.slice, weight: 9}
  tenants: {unit: tenant-*.slice, weight: 2, cpus: {max: 4}}
  services: {unit: "*.service"}
"""


def read(tmp_path, text):
    (tmp_path / "dra.yaml").write_text(text)
    return load(tmp_path / "dra.yaml").config


def test_each_match_is_a_pool_and_none_lies_inside_another(tmp_path):
    tree, config = LinuxTree(tmp_path / "host"), read(tmp_path, POLICY)
    for path in (
        "tenant.slice/tenant-a.slice/tenant-a-web.slice/app.service",
        "tenant.slice/tenant-vip.slice/tenant-vip-db.slice",
        "tenant.slice/tenant-vip.slice/tenant-vip-web.slice",
        "system.slice/dra.service",
        r"system.slice/a\x2db.service",
    ):
        tree.add_cgroup(path)
    matches = Matches(tree.mount)
    matches.search(config, 0)
    assert {name: pool.weight for name, pool in matches.expand(config).pools.items()} == {
        "vip": 9,
        "tenant-a.slice": 2,
        "tenant-vip-web.slice": 2,
        r"a\x2db.service": 1,
    }


def test_pools_come_with_their_units_and_go_a_minute_after(tmp_path):
    tree, config = LinuxTree(tmp_path / "host"), read(tmp_path, POLICY)
    matches = Matches(tree.mount)

    def search(now_s):
        return matches.search(config, now_s), list(matches.expand(config).pools)[1:]

    assert search(0) == (False, [])
    tree.add_cgroup("tenant.slice/tenant-a.slice")
    assert search(2) == (True, ["tenant-a.slice"])
    pool = matches.expand(config).pools["tenant-a.slice"]
    assert (pool.unit, pool.optional, pool.cpus.max.value) == ("tenant-a.slice", True, 4)
    tree.remove_cgroup("tenant.slice/tenant-a.slice")
    assert search(30) == (False, ["tenant-a.slice"])
    assert search(63) == (True, [])


@pytest.mark.parametrize(
    ("pool", "complaint"),
    [
        ("{unit: tenant-*}", "not a slice, service or scope"),
        ("{unit: 'tenant-[ab].slice'}", "not a unit name"),
        ("{unit: tenant-*.slice, backlog: {file: /run/q}}", "one source"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(tmp_path, pool, complaint):
    with pytest.raises(InputError, match=complaint):
        read(tmp_path, f"pools: {{tenants: {pool}}}")
