import json

import pytest
from click.testing import CliRunner

from dra_daemon.cli import dra
from support.linux_tree import LinuxTree, write_files

SCENARIO = """\
simulation: {cpus: 16, trace: demand.csv}
pools:
  web:
    cpus: {min: 4}
  batch: {}
exclusive: true
"""
TRACE = "time,pool,cpu\n0,web,1\n0,batch,1\n10,web,1\n"


def run(*arguments):
    return CliRunner().invoke(dra, list(map(str, arguments)), catch_exceptions=False)


def test_offline_check_shows_the_policy_after_drop_ins(write):
    path = write("pools: {web: {unit: absent.slice, cpus: {min: 4000}}}")
    write("pools: {web: {weight: 7}}", "conf.d/a.yaml")
    write("dry_run: true", "conf.d/b.yml")
    result = run("check", "--offline", "--config", path)
    assert result.exit_code == 0
    assert "weight: 7" in result.stdout
    assert "b.yml is ignored" in " ".join(result.stdout.split())
    report = json.loads(run("check", "--offline", "--json", "--config", path).stdout)
    assert (report["policy"]["pools"]["web"]["weight"], report["policy"]["dry_run"]) == (7, False)


def test_check_says_what_is_left_to_move(write):
    write(TRACE, "demand.csv")
    path = write(SCENARIO)
    assert "Left to move: 10 CPUs" in run("check", "--config", path).stdout
    assert json.loads(run("check", "--json", "--config", path).stdout)["room"]["movable_cpus"] == 10


@pytest.mark.parametrize("limits", ["min: 40", "min: 8, max: 25%", "min: 50%, max: 2"])
def test_minimums_that_this_host_cannot_meet_exit_78_with_their_line(write, limits):
    write(TRACE, "demand.csv")
    path = write(SCENARIO.replace("min: 4", limits))
    result = run("check", "--json", "--config", path)
    assert result.exit_code == 78
    assert result.stderr.startswith(f"dra: {path}:4: pools.web.cpus.min: ")
    assert json.loads(result.stdout)["ok"] is False


def test_init_writes_a_valid_policy_and_never_overwrites(tmp_path):
    path = tmp_path / "new/dra.yaml"
    assert run("init", "--config", path).exit_code == 0
    assert "It is in dry-run" in run("check", "--offline", "--config", path).stdout
    path.write_text("mine")
    link = tmp_path / "link.yaml"
    link.symlink_to(tmp_path / "elsewhere")
    for existing in (path, link):
        result = run("init", "--config", existing)
        assert (result.exit_code, "never overwrites" in result.stderr) == (1, True)
    assert path.read_text() == "mine"
    assert not link.exists()


def test_init_and_check_look_where_the_backend_does(tmp_path, monkeypatch):
    tree = LinuxTree(tmp_path / "host")
    tree.add_cgroup("/web")
    write_files(tree.folder("/web"), {"cpu.max": "50000 100000"})
    for variable, folder in tree.environment.items():
        monkeypatch.setenv(variable, folder)
    path = tmp_path / "dra.yaml"
    assert "Pools: /web." in run("init", "--config", path).stdout
    path.write_text(path.read_text() + "exclusive: true")
    assert "quota" in run("check", "--config", path).stdout.lower()


def test_simulate_also_takes_its_scenario_as_config(write):
    write(TRACE, "demand.csv")
    path = write(SCENARIO)
    options = "--policy", "reactive", "--json"
    results = json.loads(run("simulate", "--config", path, *options).stdout)
    assert results == json.loads(run("simulate", path, *options).stdout)
