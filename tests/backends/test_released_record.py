"""Records and notes that dra 0.1.0 wrote are restored whole.

Inodes and file times belong to the host that they were written on, so the tests swap in their own.
"""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from dra_daemon.backends.undo import FILE_NAME
from dra_daemon.units import GIB, MIB
from support.contract_test import SHARING, sample_until
from support.linux_tree import write_files
from support.stages import SolarisStage, TreeStage
from support.systemd_host import StandInStage

RELEASED = Path(__file__).with_name("written_by_0.1.0")


def released_record(backend):
    return json.loads((RELEASED / backend / FILE_NAME).read_text())


def test_a_record_of_cgroup_files(tmp_path):
    with closing(TreeStage(tmp_path)) as stage:
        record = released_record("cgroup2")
        for original in record["originals"]:
            name, text = (
                ("cpuset.cpus", 7) if original["resource"] == "cpu" else ("memory.high", MIB)
            )
            folder = stage.cgroup(original["target"])
            write_files(folder, {name: text})
            original["values"]["inode"] = str((folder / name).stat().st_ino)
        write_files(stage.state_dir, {FILE_NAME: json.dumps(record)})
        stage.open().restore()
        assert stage.settings() == {"web": ({2, 3}, 2 * GIB), "batch": (set(), None)}


def test_a_record_of_processor_sets_and_caps(tmp_path, monkeypatch):
    with closing(SolarisStage(tmp_path, monkeypatch)) as stage:
        before = stage.settings()
        stage.host.set("cpus", 5, pset="web_set")
        stage.host.set("zones", "web", cap=GIB)
        stage.host.set("projects", "batch", cap=GIB)
        write_files(stage.state_dir, {FILE_NAME: json.dumps(released_record("solaris"))})
        stage.open().restore()
        assert stage.settings() == before


@pytest.mark.parametrize("copy", ["record", "notes"])
def test_a_split_of_units_ends_when_the_new_daemon_shares(tmp_path, copy):
    with closing(StandInStage(tmp_path)) as stage:
        drop_ins = stage.systemd.drop_ins
        shutil.copytree(RELEASED / "systemd/system.control", drop_ins, dirs_exist_ok=True)
        for note in drop_ins.glob("*/*.dra"):
            status = note.with_name(f"50-{note.stem}.conf").stat()
            stamp = f'"stamp":"{status.st_ino}:{status.st_mtime_ns}"'
            text = re.sub(r'"stamp":"[\d:]+"', stamp, note.read_text())
            note.write_text(text.replace("/var/lib/dra", str(stage.state_dir)))
        if copy == "record":
            boot_id = (stage.tree.proc / "sys/kernel/random/boot_id").read_text().strip()
            record = released_record("systemd") | {"boot_id": boot_id}
            write_files(stage.state_dir, {FILE_NAME: json.dumps(record)})
        stage.systemd.Reload()
        assert stage.settings() == {"web": ({5}, 256 * MIB), "batch": ({3, 4}, None)}

        backend, _ = stage.attach(**SHARING)
        assert stage.settings() == {"web": (set(range(1, 6)), GIB), "batch": (set(range(8)), None)}
        theirs = [
            "web.slice.d",
            "web.slice.d/50-AllowedCPUs.conf",
            "web.slice.d/50-MemoryHigh.conf",
        ]
        sample_until(backend, lambda _: stage.systemd.drop_in_names() == theirs)
