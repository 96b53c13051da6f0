"""The JSON Schema, the manual pages and the documentation agree with the types."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from dra_daemon.config.json_schema import json_schema
from dra_daemon.config.schema import Config
from dra_daemon.config.shapes import all_keys
from dra_daemon.errors import InputError

ROOT = Path(__file__).parents[2]
VALIDATOR = Draft7Validator(json_schema())
POOL = "pools:\n  web:\n    unit: web.slice\n    "


def test_the_shipped_schema_is_current():
    Draft7Validator.check_schema(VALIDATOR.schema)
    assert json.loads((ROOT / "deploy/dra.schema.json").read_text()) == VALIDATOR.schema, (
        "run: python -m dra_daemon.config.json_schema > deploy/dra.schema.json"
    )


@pytest.mark.parametrize(
    "text",
    [
        (ROOT / "etc/dra.yaml").read_text(),
        POOL + "cpus: {min: 2, max: 50%}\n    memory: {min: 0, max: 2 GiB}",
        POOL + "cpus: off\n    memory: {min: 2gb, max: infinity}\n    optional: yes",
        POOL + "schedule: [{days: [sat, sun], from: 22:00, to: 08:30, cpus: {min: 4}}]",
        POOL + "min_hold: 1h 30m\ninterval: 500ms\nreserve: {cpus: 0, cpu_ids: '0-3,8'}",
        "x-a: &a {weight: 2}\nsimulation: {cpus: 8}\nhistory:\npools: {a: {<<: *a}, b: }",
    ],
)
def test_editors_accept_what_dra_accepts(read, text):
    read(text)
    VALIDATOR.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "line",
    ["wieght: 1", "weight: 0", "memory: {min: 512}", "cpus: {max: 0}", "memory:", "min_hold: x"],
)
def test_editors_refuse_what_dra_refuses(read, line):
    with pytest.raises(InputError):
        read(POOL + line)
    assert not VALIDATOR.is_valid(yaml.safe_load(POOL + line))


def test_the_reference_names_every_key():
    page = (ROOT / "docs/policy.md").read_text()
    documented = {part for span in re.findall(r"`([\w.]+)`", page) for part in span.split(".")}
    elsewhere = {"frl", "simulation", "workload"}
    keys = {key[-1] for key, _, _ in all_keys(Config) if not elsewhere & {*key[:-1]}}
    assert keys - documented == set()


def test_the_examples_in_the_reference_load(read):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/policy.md").read_text(), re.DOTALL)
    policies = [read(text) for text in examples if not text.startswith("# /etc/dra/conf.d")]
    assert len(policies) >= 3


def test_the_manual_pages_cover_commands_and_keys(tmp_path):
    subprocess.run([sys.executable, ROOT / "deploy/man/generate.py", tmp_path], check=True)
    commands = (tmp_path / "man8/dra.8").read_text()
    assert ".SS dra check" in commands
    assert r"\-\-offline" in commands
    assert "pools.NAME.cpus.min" in (tmp_path / "man5/dra.yaml.5").read_text()
