import resource
from contextlib import closing
from types import SimpleNamespace

import pytest

from dra_daemon.backends.linux.files import Roots
from dra_daemon.backends.linux.sampler import Sampler, Target
from dra_daemon.backends.systemd.other import Other
from dra_daemon.backends.systemd.setting import Setting
from dra_daemon.backends.systemd.tree import running_units, slices_around, survey, unit_of
from dra_daemon.backends.systemd.units import Place, clashes
from support.linux_tree import LinuxTree, write_files


@pytest.fixture
def mount(tmp_path):
    tree = LinuxTree(tmp_path)
    for path in (
        "init.scope",
        "_cpu.slice",
        "docker",
        "empty.mount",
        "user.slice/user@0.service/db.service",
        "system.slice/db.service",
        "system.slice/fuse.mount",
        "system.slice/system-getty.slice/getty@tty1.service",
    ):
        tree.add_cgroup(path)
    write_files(tree.folder("empty.mount"), {"cgroup.events": "populated 0"})
    return tree.mount


def test_units_beside_a_pool_outgrow_the_usual_descriptor_limit(mount):
    for number in range(1100):
        cpus = {"cpuset.cpus.effective": "3" if number == 999 else "0"}
        write_files(mount / f"system.slice/z{number}.service", cpus)
    roots = Roots(mount)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with (
            closing(Sampler(roots)) as sampler,
            closing(Other(SimpleNamespace(rivals={}), roots, print)) as other,
        ):
            sampler.watch([Target("db", mount / "system.slice/db.service", False)], {0}, 0.0)
            layout = survey(mount, frozenset({"db.service"}), frozenset({"system.slice"}))
            siblings = tuple(folder for folder in layout.siblings if folder.name[0] == "z")
            other.follow(layout._replace(siblings=siblings))
            other.shared = frozenset(range(4))
            assert other.read() == {0, 3}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_other_is_the_siblings_along_a_pools_path(mount):
    layout = survey(mount, frozenset({"db.service"}), frozenset({"system.slice"}))
    assert layout.ancestors == (mount / "system.slice",)
    assert layout.foreign == (mount / "docker",)
    siblings = {"cpu.slice", "init.scope", "user.slice", "fuse.mount", "system-getty.slice"}
    assert set(map(unit_of, layout.siblings)) == siblings


def test_a_users_unit_is_not_taken_for_the_systems(mount):
    running = running_units(mount)
    assert running["db.service"] == mount / "system.slice/db.service"
    assert running["cpu.slice"] == mount / "_cpu.slice"


def test_pools_may_not_nest_or_repeat():
    places = {
        "all": Place("a.slice"),
        "inner": Place("app.service", slices_around("a-b.slice")),
        "db": Place("db.service", slices_around("-.slice")),
        "alias": Place("db.service"),
    }
    assert clashes(places).keys() == {"inner", "alias"}


@pytest.mark.parametrize(
    ("resource", "text", "on_the_bus"),
    [("cpu", "0-3,9", b"\x0f\x02"), ("cpu", "", b""), ("memory", "infinity", 2**64 - 1)],
)
def test_values_as_systemd_takes_them(resource, text, on_the_bus):
    setting = Setting("web.slice", resource)
    _unit, runtime, [(_name, (_signature, sent))] = setting.set_call(text).body
    assert (runtime, sent) == (True, on_the_bus)
    assert setting.from_bus(on_the_bus) == text
