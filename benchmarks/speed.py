"""Time dra through the interfaces that users call, each figure beside its reference and target.

The guest's parts need root, and share one boot. Add `layers` to profile them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pkgutil import resolve_name
from statistics import median

from speed_rows import HEADER, amount, show

PROJECT = Path(__file__).parent.parent
GUEST_PARTS = ("calm", "step", "moving")
HOST_PARTS = {
    "look": "speed_look:looks",
    "commands": "speed_service:commands",
    "week": "speed_service:week",
    "paper": "speed_simulator:paper",
    "replay": "speed_service:replay",
    "tight": "speed_simulator:tight",
    "reading": "speed_simulator:reading",
}


def in_guest(parts, window_s, folder):
    script = f"PYTHONPATH=tests /opt/dra/bin/python benchmarks/speed_guest.py {' '.join(parts)}"
    script += f" --window {window_s} --output $OUT/speed.json"
    command = [PROJECT / "tests/guest/run.sh", "systemd", "--quick", "--out", folder]
    larger = os.environ | {"GUEST_QEMU_ARGS": "-smp 20 -m 4096"}
    subprocess.run([*command, "--command", script], check=True, env=larger, stdout=sys.stderr)
    return json.loads(next(folder.glob("*/speed.json")).read_text())


def show_guest(results):
    for load, pools in (("idle", "idle"), ("light", "lightly loaded")):
        if dra := results.get(f"dra {load}"):
            oomd = results[f"oomd {load}"]
            reference = f"oomd: {amount(oomd['own_ms'], 'ms/s')}"
            show(f"Daemon CPU, 16 {pools} pools", dra["own_ms"], "ms/s", oomd["own_ms"], reference)
            ours, theirs = (one["pid1_ms"] + one["bus_ms"] for one in (dra, oomd))
            reference = f"oomd: {amount(theirs, 'ms/s')}"
            show("PID 1, D-Bus and journald meanwhile", ours, "ms/s", reference=reference)
            reference = f"oomd: {amount(oomd['triggers_ms'], 'ms/s')}"
            show("The kernel's trigger threads", dra["triggers_ms"], "ms/s", reference=reference)
            show("D-Bus calls meanwhile", dra["calls"], "", 0)
    if dra := results.get("dra light"):
        reference = f"oomd: {amount(results['oomd light']['resident_mib'], 'MiB')}"
        show("Resident memory in the guest", dra["resident_mib"], "MiB", 50, reference)
    if moving := results.get("dra moving"):
        show("Daemon CPU, moving CPUs every second", moving["own_ms"], "ms/s")
        show("PID 1 meanwhile", moving["pid1_ms"], "ms/s")
        changes = moving["changes"]
        show("D-Bus calls meanwhile", moving["calls"], "", changes, f"{changes} settings changed")
    if steps_ms := results.get("dra steps"):
        reference = f"a bare trigger: {amount(median(results['bare steps']), 'ms')}"
        show("Load step to CPUs granted, median", median(steps_ms), "ms", 300, reference)


def main():
    known = [*GUEST_PARTS, *HOST_PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(known)}, layers")
    parser.add_argument(
        "--window", type=float, default=60, help="seconds for which calm pools are watched"
    )
    arguments = parser.parse_args()
    parts = arguments.parts or known
    if unknown := set(parts) - {*known, "layers"}:
        parser.error(f"no part {', '.join(unknown)}; there are {', '.join(known)} and layers")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed dra is compiled.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    sys.path.append(str(PROJECT / "tests"))
    with tempfile.TemporaryDirectory() as name:
        guest_parts = [part for part in parts if part not in HOST_PARTS]
        results = in_guest(guest_parts, arguments.window, Path(name)) if guest_parts else {}
    print(HEADER)
    show_guest(results)
    for part in filter(HOST_PARTS.get, parts):
        with tempfile.TemporaryDirectory() as name:
            resolve_name(HOST_PARTS[part])(Path(name))


if __name__ == "__main__":
    main()
