"""Files that dra 0.1.0 wrote open whole.

They come from 150 s on a simulated host of 8 CPUs and 8 GiB, with one pin and one pause. The
figures here are what that version read from them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dra_daemon.service.history.reader import read_history
from dra_daemon.units import GIB
from support.daemon import POOLS

FILES = Path(__file__).with_name("written_by_0.1.0")
SUMS = {
    "cpu_busy": 788.75,
    "cpu_waiting": 463.725,
    "measured": 294,
    "weight": 1323,
    "cpus": 1176,
    "live_cpus": 1176,
    "memory_limit_bytes": 1102.5 * GIB,
    "live_memory_limit_bytes": 1102.5 * GIB,
    "memory_used_bytes": 441 * GIB,
    "memory_working_set_bytes": 441 * GIB,
}


def test_its_history_has_every_row_event_and_valuation():
    recording = read_history(FILES)
    assert (recording.pools, recording.unreadable) == (("web", "batch"), ())
    counts = len(recording.time_s), len(recording.events), len(recording.explanations)
    assert counts == (147, 28, 4)
    assert {name: np.nansum(getattr(recording, name)) for name in SUMS} == pytest.approx(SUMS)
    assert np.isnan(recording.kernel_weight).all()


def test_a_daemon_takes_over_its_models_overrides_and_history(site):
    shutil.copytree(FILES, site.state_dir)
    (site.folder / "demand.csv").write_text("time,pool,cpu,memory\n0,web,1,2GiB\n9999,web,1,2GiB\n")
    site.write(
        simulation={"cpus": 8, "memory": "8GiB", "trace": "demand.csv", "speed": 40},
        pools={name: pool | {"memory": {}} for name, pool in POOLS.items()},
    )
    assert "One more gains" in site.dra("explain", "--at", "2024-01-01T00:01Z")
    daemon = site.start()
    web, batch = site.status()["pools"]
    assert daemon.stop() == 0
    assert (web["state"], web["cpus"]["min"], web["memory"]["min_bytes"]) == ("pinned", 5, 3 * GIB)
    assert batch["state"] == "paused"
    assert {event["level"] for event in daemon.events()} == {"info"}
    assert not list(site.state_dir.glob("*.aside"))
    old, new = (json.loads((at / "models.json").read_text()) for at in (FILES, site.state_dir))
    assert new["content"]["dra"].keys() == old["content"]["dra"].keys()
    assert len(read_history(site.state_dir).time_s) > 147
