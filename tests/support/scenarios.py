"""Small scenario files, and `dra simulate` run on them."""

import json

import yaml
from click.testing import CliRunner

from dra_daemon.cli import dra


def write_scenario(folder, rows, pools, cpus=4, simulation=None, **keys):
    """`rows` are (time, pool, cpu)."""
    lines = ["time,pool,cpu", *(",".join(map(str, row)) for row in rows)]
    (folder / "demand.csv").write_text("\n".join(lines) + "\n")
    policy = {
        "backend": "simulated",
        "exclusive": True,
        "reserve": {"cpus": 0},
        "simulation": {"cpus": cpus, "trace": "demand.csv", **(simulation or {})},
        "pools": pools,
        **keys,
    }
    path = folder / "scenario.yaml"
    path.write_text(yaml.safe_dump(policy, sort_keys=False))
    return path


def simulate(*arguments):
    return CliRunner().invoke(dra, ["simulate", *map(str, arguments)], catch_exceptions=False)


def results(*arguments):
    outcome = simulate(*arguments, "--json")
    assert outcome.exit_code == 0, outcome.output
    return json.loads(outcome.stdout)["results"]
