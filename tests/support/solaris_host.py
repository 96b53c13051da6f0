"""A pretend Solaris host: the stand-in commands in a folder, and the state behind them."""

import marshal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from support import solaris_tools
from support.solaris_tools import POOLD, RCAP


class SolarisHost:
    """Put `bin` first on PATH to use it."""

    def __init__(self, folder, psets, threads_per_core=1):
        """`psets` gives the CPU ids of each set, pset_default included."""
        self.bin = folder
        folder.mkdir()
        script = folder / "stand-in"
        script.write_text(
            f"#!{sys.executable} -SI\nimport sys\n"
            f"sys.path.append({str(Path(solaris_tools.__file__).parent)!r})\n"
            "from solaris_tools import main\nsys.exit(main())\n"
        )
        script.chmod(0o755)
        for name in solaris_tools.COMMANDS:
            (folder / name).symlink_to(script)
        idle = {"threads": 0, "updates": 0, "runnable": 0}
        online = {"status": "on-line", "pinned": False, "chip": 0, "user": 0, "idle": 0}
        cpus = sorted((cpu, name) for name, ids in psets.items() for cpu in ids)
        state = {
            "psets": {
                name: {"id": -1 if name == "pset_default" else n, "min": 1, "max": 65536, **idle}
                for n, name in enumerate(psets, start=1)
            },
            "cpus": [
                {"id": cpu, "pset": name, "core": cpu // threads_per_core, **online}
                for cpu, name in cpus
            ],
            "zones": {},
            "projects": {},
            "services": {POOLD: "disabled", RCAP: "online"},
            "zonename": "global",
            "enabled": True,
            "privileged": True,
            "pset_kstats": True,
            "boot_time": 1_700_000_000,
            "clock": time.monotonic(),
            "busy": [],
            "hanging": [],
            "writes": [],
        }
        (folder / "state").write_bytes(marshal.dumps(state))

    @contextmanager
    def edit(self):
        with (self.bin / "state").open("r+b") as file:
            state = solaris_tools.load(file)
            yield state
            solaris_tools.save(file, state)

    @property
    def state(self):
        with self.edit() as state:
            return state

    def set(self, *keys, **values):
        """Update the mapping that `keys` lead to."""
        with self.edit() as part:
            for key in keys:
                part = part[key]
            part.update(values)

    def add(self, kind, name, rss=0, cap=0):
        """`kind` is zones or projects."""
        with self.edit() as state:
            state[kind][name] = {
                "id": 100 + len(state[kind]),
                "rss": rss,
                "cap": cap,
                "enforced": cap,
                "paged": 0,
                "attributes": [f"project.pool={name}"],
            }

    def cpus(self, pset):
        return frozenset(cpu["id"] for cpu in solaris_tools.members(self.state, pset))

    def destroy(self, pset):
        with self.edit() as state:
            for cpu in solaris_tools.members(state, pset):
                cpu["pset"] = "pset_default"
            del state["psets"][pset]
