"""Runs contenders in the guest. It changes real units: never run it anywhere else."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

CARRY, OUT, CGROUPS = Path("/carry"), Path("/out"), Path("/sys/fs/cgroup")
LEAD_S = 0.5
"""For the loads to start their threads."""
WATCHED = ("cpu.stat", "cpuset.cpus.effective", "cpu.idle")


def call(*words):
    return subprocess.run([*map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def read(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def launch(pool, run, folder):
    """The service waits for its start time, so that dra can find it first."""
    work = f"spin $start {run['seconds']} {pool['threads']}"
    if not pool["threads"]:
        work = f"jobs $start {pool['job_s']} {CARRY / pool['arrivals']} {folder / pool['name']}"
    os.mkfifo(f"/run/{pool['name']}.start")
    script = f"read start </run/{pool['name']}.start; exec {run['prefix']} {CARRY}/load {work}"
    where = f"--unit={pool['name']}", f"--slice={pool['slice']}", "--remain-after-exit"
    call("systemd-run", "-q", *where, "sh", "-c", script.replace("$", "$$"))


def observe(pool):
    return {name: read(CGROUPS / pool["cgroup"] / name) for name in WATCHED}


def watch(run, start_s):
    for second in range(run["seconds"] + 1):
        # The last look must find the threads still there.
        time.sleep(max(start_s + min(second, run["seconds"] - 0.01) - time.monotonic(), 0))
        yield {
            "time_s": time.monotonic() - start_s,
            "pools": {pool["name"]: observe(pool) for pool in run["pools"]},
        }


def ask_dra(command):
    """Starting another Python for it would take the emulator longer than a whole run."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("/run/dra/control.sock")
        connection.sendall(json.dumps({"command": command}).encode() + b"\n")
        return json.loads(connection.makefile().readline())["answer"]


def wait_for_end(service):
    while (state := call("systemctl", "show", "-P", "SubState", service).strip()) == "running":
        time.sleep(0.2)
    assert state == "exited", f"{service} is {state}"


def contend(run):
    folder = OUT / run["key"]
    folder.mkdir()
    pools, result = run["pools"], {}
    for pool in pools:
        launch(pool, run, folder)
        if pool["properties"]:
            call("systemctl", "set-property", "--runtime", pool["unit"], *pool["properties"])
    if run["policy"]:
        Path("/etc/dra").mkdir(exist_ok=True)
        Path("/etc/dra/dra.yaml").write_text(json.dumps(run["policy"]))
        call("systemctl", "start", "dra")
    start_s = time.monotonic() + LEAD_S
    for pool in pools:
        Path(f"/run/{pool['name']}.start").write_text(f"{start_s}\n")
        Path(f"/run/{pool['name']}.start").unlink()
    result["seconds"] = [*watch(run, start_s)]
    if run["policy"]:
        result["status"] = ask_dra("status")
    for pool in pools:
        wait_for_end(pool["name"])
    if run["policy"]:
        call("systemctl", "stop", "dra")
        journal = call("journalctl", "-u", "dra", "-o", "cat", f"--since=-{run['seconds'] + 9}s")
        (folder / "journal").write_text(journal)
        shutil.move("/var/lib/dra", folder / "state")
    call("systemctl", "stop", *(pool["unit"] for pool in pools))
    shutil.rmtree("/run/systemd/system.control", ignore_errors=True)
    call("systemctl", "daemon-reload")
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    # The looks must be on time, and take next to nothing.
    os.nice(-20)
    for run in json.loads(Path(sys.argv[1]).read_text()):
        print(run["key"], flush=True)
        assert "cpu" not in read(CGROUPS / "cgroup.subtree_control"), "the last run left controls"
        contend(run)
