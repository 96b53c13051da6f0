"""What cgroup2 and cgroup1 promise beyond the contract, where it takes a kernel to show."""

import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from dra_daemon.backends.interface import SetCpus
from dra_daemon.control.loop import Loop
from dra_daemon.errors import NoPermissionError
from support.contract_test import SHARING, Contract, SharingContract, apply, run_until, sample_until
from support.guest import offline, sh, until
from support.guest_stages import RuncContainer

NOBODY = 65534


@contextmanager
def unprivileged():
    os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


class DirectContract(Contract, SharingContract):
    def test_a_second_writer_keeps_its_pool(self, stage):
        backend, host = stage.attach()
        before = stage.settings()
        stage.split(backend, host)
        (stage.folders("web")[0] / "cpuset.cpus").write_text("0")
        sample_until(backend, lambda sample: sample.host_changed)
        assert "something else" in backend.attach(stage.config()).pools[0].stood_down
        assert stage.memory_limit("web") is None
        backend.restore()
        assert stage.settings() == {"web": ({0}, None), "batch": before["batch"]}

    def test_a_cgroup_made_again_between_two_looks_is_confined_again(self, stage):
        loop = Loop(stage.open(), stage.config())

        def is_split():
            limited = stage.memory_limit("web") or not stage.has_memory_limits
            return limited and stage.cpus("web").isdisjoint(stage.cpus("batch"))

        run_until(loop, is_split)
        stage.remove("web")
        stage.create("web")
        assert not is_split()
        run_until(loop, is_split)

    def test_a_container_follows_its_pool_across_restarts(self, stage, tmp_path):
        backend, host = stage.attach()
        stage.split(backend, host)
        cgroup = stage.target("web")["cgroup"]
        with closing(RuncContainer(tmp_path / "box", f"{cgroup}/box")) as box:
            stage.vacate("web")
            for cpus in (frozenset({0, 1}), frozenset({0})):
                box.start()
                assert box.cpus() == backend.sample().holdings.cpus[0]
                assert not apply(backend, SetCpus("web", cpus))[1]
                assert box.cpus() == cpus
                box.close()
            box.start()
            backend.restore()
            assert box.cpus() == {cpu.id for cpu in host.cpus}

    def test_a_pinned_task_keeps_what_it_can_and_gets_the_rest_back(self, stage):
        backend, _ = stage.attach(**SHARING)
        stage.pin("batch", {1, 2})
        for fence, left in (({0, 1}, {1}), ({3}, {3})):
            assert not apply(backend, SetCpus("batch", frozenset(fence)))[1]
            assert stage.cpus("batch") == left
        stage.open().restore()
        assert stage.cpus("batch") == {1, 2}

    def test_without_root_a_dry_run_works_and_a_live_run_is_refused(self, stage):
        dry_run, live = stage.config(dry_run=True), stage.config()
        first, second = stage.open(), stage.open()
        stage.load("web", 1)
        with unprivileged():
            first.inspect(live)
            loop = Loop(first, dry_run)
            run_until(loop, lambda: loop.last and loop.last.sample.cpu_busy[0] > 0.5)
            with pytest.raises(NoPermissionError, match="--dry-run"):
                second.attach(live)

    def test_a_cpu_that_goes_offline_is_no_second_writer(self, stage):
        backend, host = stage.attach()
        kept, lost = sorted(stage.split(backend, host)["batch"][0])
        with offline(lost):
            until(lambda: stage.cpus("batch") == {kept})
            sample_until(backend, lambda sample: sample.host_changed and not sample.writing)
            host = backend.attach(stage.config())
            assert lost not in {cpu.id for cpu in host.cpus}
            assert not apply(backend, SetCpus("batch", frozenset({0, kept})))[1]
            assert not [pool for pool in host.pools if pool.stood_down]
            backend.restore()
            assert stage.cpus("batch") == stage.cpus("web") == {cpu.id for cpu in host.cpus}

    @pytest.mark.slow
    def test_the_daemon_is_killed_under_load_and_dra_restore_undoes_it(self, stage):
        before, policy = stage.settings(), stage.policy()
        stage.load("web", 5)
        dra = [sys.executable, "-m", "dra_daemon"]
        with subprocess.Popen([*dra, "run", "--config", policy]) as daemon:
            try:
                until(lambda: len(stage.cpus("web")) > len(stage.cpus("batch")), 90)
                until(lambda: stage.memory_limit("batch") or not stage.has_memory_limits)
            finally:
                daemon.send_signal(signal.SIGKILL)
        policy.write_text(f"{policy.read_text()}\n: broken [")
        sh(f"{' '.join(dra)} restore --config {policy}")
        assert stage.settings() == before
