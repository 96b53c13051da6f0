import pytest

from dra_daemon.backends.registry import BUILT_IN, backend_name, open_backend
from dra_daemon.config.schema import Config, Pool
from dra_daemon.config.simulation import Simulation
from dra_daemon.errors import DraError, PolicyKeyError
from support.linux_tree import write_files

V2 = "cgroup2 /sys/fs/cgroup cgroup2 rw,nosuid 0 0"
HYBRID = (
    "cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n"
    "cgroup /sys/fs/cgroup/cpuset cgroup rw,relatime,cpuset 0 0"
)


@pytest.mark.parametrize(
    ("pool", "mounts", "name"),
    [
        (Pool(unit="web.slice"), V2, "systemd"),
        (Pool(cgroup="/web"), V2, "cgroup2"),
        (Pool(cgroup="/web"), HYBRID, "cgroup1"),
        (Pool(pset="web_set"), "", "solaris"),
        (Pool(), V2, "simulated"),
    ],
)
def test_auto_follows_the_targets(tmp_path, monkeypatch, pool, mounts, name):
    write_files(tmp_path, {"self/mounts": mounts})
    monkeypatch.setenv("DRA_PROC_ROOT", str(tmp_path))
    assert backend_name(Config({"web": pool}, simulation=Simulation(4))) == name


@pytest.mark.parametrize("name", [*BUILT_IN, "simulated"])
def test_opening_a_backend_touches_nothing(tmp_path, name):
    open_backend(name, tmp_path / "state").close()
    assert not list(tmp_path.iterdir())


def test_a_misspelt_backend_gets_a_suggestion():
    with pytest.raises(PolicyKeyError, match=r"backend: .*Did you mean 'simulated'"):
        backend_name(Config({}, backend="simulatd"))


def test_a_package_registers_its_own_through_an_entry_point(tmp_path, monkeypatch):
    files = {
        "acme_pools.py": "class Backend:\n def __init__(self, folder): self.folder = folder",
        "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1",
        "acme-1.dist-info/entry_points.txt": (
            "[dra.backends]\nacme = acme_pools:Backend\nbroken = acme_gone:Backend"
        ),
    }
    write_files(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    assert open_backend(backend_name(Config({}, backend="acme")), tmp_path).folder == tmp_path
    with pytest.raises(DraError, match=r"broken backend cannot be loaded .*reinstall"):
        open_backend("broken", tmp_path)
