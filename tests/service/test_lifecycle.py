import json
import os
import resource
import signal
import socket

import pytest

from dra_daemon.backends.undo import Original, UndoRecord
from dra_daemon.service.instance import Note, write_note
from dra_daemon.service.recovery import restore_now
from support.daemon import POOLS, eventually

BOTH = {"cpu", "memory"}


def leave_record(site):
    originals = [Original("web", name, {}) for name in BOTH]
    UndoRecord(site.state_dir, "recorded", "boot").remember(originals)
    site.runtime_dir.mkdir()


def test_a_second_instance_is_refused_and_a_stop_restores(site):
    daemon = site.start()
    assert site.confined() == BOTH
    second = site.spawn("--dry-run")
    assert second.wait() == 1
    assert "another dra is running" in second.lines[-1]
    assert "another dra" in site.dra("restore", "--after-exit", SERVICE_RESULT="exit-code")
    assert site.confined() == BOTH
    assert site.status()["service"]["pid"] == daemon.process.pid
    assert daemon.stop() == 0
    assert site.confined() == set()
    assert "not running" in site.dra("status", code=3)


@pytest.mark.parametrize("reason", ["hold", "upgrade"])
def test_a_stop_can_keep_the_cpu_split(site, reason):
    site.write(on_exit="hold" if reason == "hold" else "restore")
    daemon = site.start()
    if reason == "upgrade":
        (site.runtime_dir / "keep-cpus").touch()
    assert daemon.stop() == 0
    site.dra("restore", "--after-exit", SERVICE_RESULT="success")
    assert site.confined() == {"cpu"}
    site.dra("restore")
    assert site.confined() == set()


def test_a_crash_lifts_memory_limits_and_keeps_the_cpu_split(site):
    daemon = site.start()
    (site.folder / "crash").touch()
    assert daemon.wait() == 1
    assert "told to crash" in daemon.await_event("crashed")["traceback"]
    assert site.confined() == {"cpu"}


def test_a_stop_that_cannot_restore_fails_and_is_finished_after_exit(site):
    daemon = site.start()
    (site.folder / "fail-restore").touch()
    assert daemon.stop() == 1
    (site.folder / "fail-restore").unlink()
    site.dra("restore", "--after-exit", SERVICE_RESULT="exit-code", EXIT_STATUS="1")
    assert site.confined() == set()


@pytest.mark.parametrize(
    ("result", "status", "left"),
    [
        ("success", "0", set()),
        ("timeout", "KILL", set()),
        ("exit-code", "78", set()),
        ("exit-code", "1", {"cpu"}),
        ("signal", "KILL", {"cpu"}),
        ("watchdog", "ABRT", {"cpu"}),
        ("oom-kill", "KILL", {"cpu"}),
    ],
)
def test_after_exit_keeps_the_split_only_for_a_restart(site, result, status, left):
    leave_record(site)
    (site.runtime_dir / "keep-cpus").touch()
    os.utime(site.runtime_dir / "keep-cpus", (0, 0))  # An upgrade that died long ago.
    site.dra("restore", "--after-exit", SERVICE_RESULT=result, EXIT_STATUS=status)
    assert site.confined() == left


def test_restore_needs_no_working_policy(site):
    leave_record(site)
    write_note(site.runtime_dir, Note(str(site.state_dir), hold_on_exit=False))
    site.config.write_text("runtime_dir: run\nstate_dir: edited\npools: [{{")
    assert "restored" in site.dra("restore")
    assert site.confined() == set()
    assert "nothing to restore" in site.dra("restore")


def test_restore_holds_a_running_daemon_in_dry_run_until_resumed(site):
    daemon = site.start()
    assert "stays in dry-run" in site.dra("restore")
    site.dra("reload")
    eventually(lambda: any(move["dry_run"] for move in daemon.events("move")))
    assert site.confined() == set()
    assert "dra restore" in site.dra("status")
    site.dra("resume")
    assert (site.status()["mode"], site.confined()) == ("live", BOTH)


def test_restore_kills_a_hung_daemon_whose_restart_leaves_the_host_alone(site):
    daemon = site.start()
    (site.folder / "hang").touch()
    eventually((site.folder / "hung").exists)
    assert "killed the daemon" in restore_now(site.config, patience_s=0.2)
    assert daemon.wait() == -signal.SIGKILL
    (site.folder / "hang").unlink()
    restarted = site.start()
    assert (site.status()["mode"], site.confined()) == ("dry-run", set())
    restarted.stop()
    assert '"restored":false' in (site.state_dir / "overrides.json").read_text()


def test_reload_applies_a_good_policy_and_keeps_the_old_one_otherwise(site):
    daemon = site.start()
    for keys, complaint in [
        ({"policy": "nonsense"}, "policy"),
        ({"pools": POOLS | {"web": {"cpus": {"min": 99}}}}, "cpus.min"),
        ({"state_dir": "elsewhere"}, "restart"),
        ({"backend": "simulated"}, "restart"),
    ]:
        site.write(**keys)
        refusal = site.dra("reload", code=78)
        assert complaint in refusal
        assert "dra.yaml:" in refusal
        assert site.pool("web")["weight"] == 8
    assert "the last reload was refused" in site.dra("status")
    eventually(lambda: len(daemon.events("reload_failed")) == 4)

    site.write(pools={"web": {"weight": 3}})
    daemon.process.send_signal(signal.SIGHUP)
    assert daemon.await_event("reloaded")["by"] == "SIGHUP"
    status = site.status()
    assert [(pool["name"], pool["weight"]) for pool in status["pools"]] == [("web", 3)]
    assert status["service"]["reload_error"] is None
    assert not daemon.events("reporting_failed")


def test_a_reload_that_fails_while_attaching_changes_nothing(site):
    daemon = site.start()
    before = site.status()["service"]
    site.write(pools={"web": {"weight": 3}}, metrics={"textfile": "dra.prom"})
    (site.folder / "fail-attach").touch()
    daemon.process.send_signal(signal.SIGHUP)
    assert "told to fail once" in daemon.await_event("reload_failed")["message"]
    eventually(lambda: site.status()["service"]["looks"] > before["looks"] + 20)
    status = site.status()
    assert [pool["weight"] for pool in status["pools"]] == [8, 1]
    assert status["service"]["config_digest"] == before["config_digest"]
    assert not (site.folder / "dra.prom").exists()
    site.dra("reload")
    assert site.pool("web")["weight"] == 3


def test_each_lack_of_the_host_is_logged_once(site):
    (site.folder / "lacks-psi").touch()
    daemon = site.start()
    (site.folder / "lacks-swap").touch()
    site.dra("reload")
    assert "lacks-swap" in site.dra("status")
    daemon.stop()
    assert [one["message"] for one in daemon.events("host_lacks")] == ["lacks-psi", "lacks-swap"]


def test_a_policy_beyond_the_host_changes_nothing(site):
    site.write(pools=POOLS | {"web": {"cpus": {"min": 99}}})
    daemon = site.spawn()
    assert daemon.wait() == 78
    assert "cpus.min" in daemon.lines[0]
    assert not site.state_dir.exists()


def test_dry_run_leaves_an_undo_record_alone_even_after_a_reload(site):
    leave_record(site)
    daemon = site.start("--dry-run")
    assert "dry-run" in site.dra("reload")
    assert daemon.await_event("move")["dry_run"]
    assert daemon.stop() == 0
    assert site.confined() == BOTH


def test_only_a_dry_run_can_do_without_folders(site):
    site.write(speed=0, state_dir="demand.csv/state", runtime_dir="demand.csv/run")
    rehearsal, live = site.spawn("--dry-run", "--duration", "30"), site.spawn()
    assert rehearsal.wait() == 0
    assert len(rehearsal.events("folder_unavailable")) == 2
    assert rehearsal.events("move")
    assert live.wait() == 1
    assert "cannot write to" in live.lines[-1]


def test_a_full_disk_is_reported_once_and_is_not_fatal(site):
    site.write(backend="simulated", speed=400)
    daemon = site.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    assert "could not be saved" in site.dra("pause")
    eventually(lambda: "cannot save the history" in site.dra("status"))
    assert daemon.stop() == 0
    subjects = [event["subject"] for event in daemon.events("save_failed")]
    assert len(subjects) == len(set(subjects))
    assert {path.name for path in site.state_dir.rglob("*")} == {"state.lock", "history"}


def test_systemd_hears_of_readiness_status_and_a_living_loop_between_rare_looks(site):
    site.write(interval="60s", speed=4, policy="static")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := str(site.folder / "notify"))
        manager.settimeout(20)
        daemon = site.spawn(environment={"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "200000"})
        assert manager.recv(4096).startswith(b"READY=1\n")
        while not (line := manager.recv(4096)).startswith(b"STATUS="):
            assert line == b"WATCHDOG=1"
        assert line.startswith(b"STATUS=live, policy static; CPUs: web ")
        assert [manager.recv(4096) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        assert site.status()["service"]["looks"] == 1

        (site.folder / "hang").touch()
        site.dra("pause")
        eventually((site.folder / "hung").exists)
        manager.settimeout(0.25)
        with pytest.raises(TimeoutError):
            for _ in range(20):
                manager.recv(4096)
        daemon.process.terminate()
        (site.folder / "hang").unlink()
        manager.settimeout(20)
        eventually(lambda: manager.recv(4096).startswith(b"STOPPING=1"))


def test_a_calm_daemon_logs_nothing_per_tick_and_imports_only_what_it_uses(site):
    site.write(backend="simulated", simulation={"cpus": 8, "duration": "10m"})
    daemon = site.run(python=("-X", "importtime", "-m", "dra_daemon"))
    assert [event["event"] for event in daemon.events()] == ["started", "split", "stopped"]
    imported = {line.split("|")[-1].strip() for line in daemon.lines}
    assert "structlog" in imported
    assert not imported & {"rich.console", "prometheus_client", "systemd", "urllib.request"}


def test_models_are_saved_while_it_runs(site):
    impatient = (
        "from dra_daemon.service import daemon; daemon.SAVE_MODELS_EVERY_S = 0.05;"
        "from dra_daemon.cli import main; main()"
    )
    site.start(python=("-c", impatient))
    eventually((site.state_dir / "models.json").exists)


def test_models_survive_a_restart_and_refused_ones_are_set_aside(site):
    site.write(speed=0, policy="frl")
    site.run("--duration", "120")
    models = site.state_dir / "models.json"
    learned = json.loads(models.read_text())
    assert set(learned["content"]["frl"]) == set(POOLS)

    site.write(speed=0, policy="frl", learning=False)
    site.run("--duration", "1")
    assert json.loads(models.read_text()) == learned

    learned["content"]["frl"]["web"] = dict.fromkeys(learned["content"]["frl"]["web"], "nonsense")
    models.write_text(refused := json.dumps(learned))
    assert site.run("--duration", "1").events("models_discarded")
    assert [path.read_text() for path in site.state_dir.glob("*.aside")] == [refused]
    assert "nonsense" not in models.read_text()
