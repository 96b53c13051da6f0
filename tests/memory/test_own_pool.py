"""Nothing that dra needs in order to let go sits under a limit of its own."""

from contextlib import closing

import pytest

from dra_daemon.control.loop import Loop
from dra_daemon.errors import PolicyKeyError
from support.contract_test import run_until
from support.linux_tree import write_files
from support.stages import TreeStage
from support.systemd_host import StandInStage

CASES = [
    (TreeStage, None, "dra itself"),
    (StandInStage, None, "dra itself"),
    (StandInStage, "dbus-broker.service", "D-Bus"),
    (StandInStage, "systemd-journald.service", "journald"),
]


def move_into_web(stage, service):
    """Without a service, it is dra that moves."""
    if service:
        stage.systemd.start(f"web.slice/{service}")
    else:
        [web] = stage.target("web").values()
        write_files(stage.tree.proc, {"self/cgroup": f"0::/{web.lstrip('/')}/dra.service"})


@pytest.mark.parametrize(("kind", "service", "name"), CASES)
def test_such_a_pool_is_refused_with_the_cause(tmp_path, kind, service, name):
    with closing(kind(tmp_path)) as stage:
        move_into_web(stage, service)
        with pytest.raises(PolicyKeyError, match=f"pools.web.*{name} runs in this pool"):
            stage.open().inspect(stage.config())


@pytest.mark.parametrize(("kind", "service", "name"), CASES[:3])
def test_a_pool_that_comes_to_be_so_has_its_limit_lifted(
    tmp_path, monkeypatch, kind, service, name
):
    monkeypatch.setattr("dra_daemon.backends.linux.base._RECHECK_GAP_S", 0.5)
    with closing(kind(tmp_path)) as stage:
        loop = Loop(stage.open(), stage.config())

        def limited():
            return [bool(limit) for limit in loop.last.sample.holdings.memory_limit_bytes[:2]]

        run_until(loop, lambda: limited() == [True, True], 10)
        move_into_web(stage, service)
        run_until(loop, lambda: limited() == [False, True], 10)
        loop.run(1)
        assert name in loop.status().pools[0].note
        assert stage.memory_limit("web") is None
