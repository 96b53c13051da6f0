"""`dra simulate`, and `dra run` on the simulated backend."""

import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from dra_daemon.cli import dra
from dra_daemon.errors import DraError
from dra_daemon.policies.interface import Policy
from dra_sim.rules import Rule
from dra_sim.run import run
from dra_sim.scenario import file_scenario
from dra_sim.suite.development import DEVELOPMENT
from dra_sim.suite.reported import SUITE
from support.scenarios import results, simulate, write_scenario

ROWS = [(0, "web", 5), (0, "batch", 0.5), (10, "web", 0.5), (10, "batch", 5), (20, "web", 0)]
POOLS = {"web": {"weight": 4}, "batch": {}}


@pytest.fixture
def path(tmp_path):
    return write_scenario(tmp_path, ROWS, POOLS, cpus=8)


def test_results_come_in_the_order_asked_and_a_family_gives_its_best(path):
    names = ["static", "buffer", "buffer-4", "buffer-2", "buffer-1", "static"]
    rows = results(path, *(f"--policy={name}" for name in names))
    assert [row["policy"] for row in rows] == names
    assert rows[1]["cost"] == min(row["cost"] for row in rows[2:5]) < rows[0]["cost"]
    assert rows[0] == rows[5] == results(path, "--policy=static")[0]


def test_a_seed_fixes_the_run():
    first, again, other = (results("demo", "--policy=reactive", "--seed", s) for s in (1, 1, 2))
    assert first == again != other


def test_dra_is_deterministic_whatever_the_date(tmp_path, path):
    plain = results(path, "--policy=dra")
    dated = [(f"2026-05-17T13:47:{11 + time}Z", pool, cpu) for time, pool, cpu in ROWS]
    assert results(write_scenario(tmp_path, dated, POOLS, cpus=8), "--policy=dra") == plain


def test_a_real_policy_file_rehearses_as_it_is(tmp_path):
    plain = results(write_scenario(tmp_path, ROWS, POOLS, cpus=8), "--policy=dra")
    pools = {
        "web": {"unit": "web.slice", "weight": 4, "memory": {"min": "2GiB"}, "dry_run": True},
        "batch": {"unit": "batch.slice"},
    }
    keys = {"backend": "auto", "dry_run": True, "state_dir": str(tmp_path / "state")}
    real = write_scenario(tmp_path, ROWS, pools, cpus=9, reserve={"cpus": 1}, **keys)
    assert results(real, "--policy=dra") == plain
    assert plain[0]["transfers_per_second"] > 0
    assert not (tmp_path / "state").exists()


def test_peers_are_not_held_to_the_write_limit(tmp_path, path):
    free = results(path, "--policy=buffer-1")
    limited = write_scenario(tmp_path, ROWS, POOLS, cpus=8, max_writes_per_second=1, interval="5s")
    assert results(limited, "--policy=buffer-1") == free


def test_a_failing_policy_is_not_scored_as_its_stand_in(path):
    with pytest.raises(DraError, match="NotImplementedError"):
        run(file_scenario(path), Rule(Policy))


def test_the_demo_shows_a_fence_moving_and_says_that_it_is_simulated():
    output = simulate("demo").output
    assert "batch's fence by" in output
    assert all(rival in output for rival in ("kernel-idle", "the best fixed split"))
    assert "These figures are simulated" in output


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ([], 2, "give either"),
        (["dmeo"], 78, "did you mean demo?"),
        (["missing.yaml"], 78, "missing.yaml"),
        (["demo", "--policy=best"], 2, "no policy 'best'"),
        (["demo", "--policy=dra", "--policy=static", "--timeline=t.csv"], 2, "one policy"),
        (["demo", "--timeline=/no/such/folder/t.csv"], 2, "folder that exists"),
        (["--recorded", "--print"], 2, "built-in"),
        (["azure-mix"], 78, "--traces"),
    ],
)
def test_a_bad_command_line(arguments, exit_code, message):
    outcome = simulate(*arguments)
    assert (outcome.exit_code, outcome.stdout) == (exit_code, "")
    assert message in outcome.stderr


@pytest.mark.parametrize(
    ("simulation", "message"),
    [
        ({"warmup": "20s"}, "nothing to score"),
        ({"duration": "10ms"}, "simulation.duration: is shorter than one step"),
        ({"cpus": 1}, "minimums need 2 CPUs"),
        ({"trace": "gone.csv"}, "gone.csv: No such file"),
        ({"threads_per_core": 3}, "multiple"),
    ],
)
@pytest.mark.parametrize("command", ["simulate", "check"])
def test_a_bad_scenario(tmp_path, command, simulation, message):
    path = write_scenario(tmp_path, ROWS, POOLS, simulation=simulation)
    outcome = CliRunner().invoke(dra, [command, "--config", str(path)], catch_exceptions=False)
    assert outcome.exit_code == 78
    assert message in outcome.stderr


def test_the_timeline_never_overwrites_the_trace(tmp_path, path):
    before = (tmp_path / "demand.csv").read_text()
    assert simulate(path, "--timeline", tmp_path / "demand.csv").exit_code == 2
    assert (tmp_path / "demand.csv").read_text() == before


def test_a_spreadsheet_takes_a_name_in_the_timeline_as_text(tmp_path):
    path = write_scenario(tmp_path, ROWS, POOLS | {"=1+1": {}})
    simulate(path, "--policy=static", "--timeline", tmp_path / "out.csv")
    rows = (tmp_path / "out.csv").read_text().splitlines()
    assert [row.split(",")[1] for row in rows] == ["pool", "web", "batch", "'=1+1"]


@pytest.mark.parametrize(
    ("rows", "remark"),
    [
        ([(0, "web", 45), (9, "web", 0)], "web asks for 45 CPUs, and the host has 4"),
        (
            [("2026-03-01", "web", 1), ("2027-03-01", "web", 1), ("2026-03-02", "web", 1)],
            "line 3: this time is 364 days after that of line 4",
        ),
        ([(0, "web", 45), (1, "web", 0), (9, "web", 0)], ""),
    ],
)
def test_a_trace_that_looks_mistaken_gets_a_remark(tmp_path, rows, remark):
    path = write_scenario(tmp_path, rows, POOLS, simulation={"duration": "5s"})
    outcome = simulate(path, "--policy=static")
    assert outcome.exit_code == 0
    assert remark in outcome.stderr if remark else not outcome.stderr


def test_dra_run_keeps_virtual_time(tmp_path):
    folders = {"state_dir": str(tmp_path / "state"), "runtime_dir": str(tmp_path / "run")}
    rows = [*ROWS[:2], (600, "web", 0.5), (600, "batch", 5), (900, "web", 0)]
    path = write_scenario(tmp_path, rows, POOLS, cpus=8, **folders)
    command = [sys.executable, "-m", "dra_daemon", "run", "--config", path, "--duration", "5m"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    events = [json.loads(line) for line in done.stderr.splitlines()]
    gained = sum(
        event["units"] * (1 if event["to"] == "web" else -1)
        for event in events
        if event["event"] == "move"
    )
    assert gained > 0


def test_the_suites_are_apart_and_generated_load_fits_the_host():
    assert len(SUITE) >= 12
    assert not {r.cpus for r in SUITE.values()} & {r.cpus for r in DEVELOPMENT.values()}
    for name, recipe in SUITE.items():
        if not name.endswith("-mix"):
            load = np.mean(recipe.scenario().model().trace.cpu.values, axis=1).sum() / recipe.cpus
            assert load > 1 if name == "overload" else 0.3 < load < 0.85, name
