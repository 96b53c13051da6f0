"""History recorded by the real daemon, replayed and reported on through the real commands."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner

from dra_daemon.cli import dra
from dra_daemon.service.history.reader import read_history
from dra_sim.recorded import recorded_scenario
from dra_sim.runnable import Runnable

HOSTILE = '<img src=x onerror="alert(1)">$x^$'
POLICY = """
backend: simulated
exclusive: {exclusive}
dry_run: {dry_run}
state_dir: state
runtime_dir: run
reserve: {{cpus: 0}}
memory_block: 256MiB
simulation: {{cpus: 8, memory: 16GiB, trace: demand.csv}}
pools:
  web: {{weight: 5, memory: {{}}, workload: {{job: 1s, threads: 7}}}}
  '{batch}': {{workload: {{job: 1s, threads: 7}}}}
"""


def call(*arguments, exit_code=0):
    result = CliRunner().invoke(dra, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def record(folder, demand, dry_run=True, batch="batch", exclusive=True):
    """`demand` gives the two pools' CPUs for each ten seconds."""
    quoted = '"' + batch.replace('"', '""') + '"'
    rows = [
        f"{10 * index},{pool},{cpus},{2 << 30}"
        for index, pair in enumerate(demand)
        for pool, cpus in zip(("web", quoted), pair, strict=True)
    ]
    (folder / "demand.csv").write_text("\n".join(["time,pool,cpu,memory", *rows]))
    policy = folder / "dra.yaml"
    policy.write_text(POLICY.format(dry_run=dry_run, batch=batch, exclusive=exclusive))
    call("run", "--config", policy)
    return policy


TAKING_TURNS = [(5, 0.5), (5, 0.5), (0.5, 0.5), (0.5, 5), (0.5, 5), (0.5, 0.5)] * 3
STEADY = [(2, 2)] * 8


@pytest.fixture(scope="module")
def taking_turns(tmp_path_factory):
    return record(tmp_path_factory.mktemp("turns"), TAKING_TURNS)


def findings(*arguments):
    return json.loads(call("report", "--json", *arguments).stdout)


def test_runnable_tasks_give_back_the_recorded_waiting_on_the_recorded_split(taking_turns):
    recording = read_history(taking_turns.parent / "state")
    load = Runnable.of(recording)
    in_burst, in_lull = (
        np.maximum(tasks - recording.live_cpus, 0) for tasks in (load.burst_tasks, load.lull_tasks)
    )
    waiting = load.burst_ratio * in_burst + (1 - load.burst_ratio) * in_lull + load.other_waiting
    assert recording.cpu_waiting.max() > 2
    np.testing.assert_allclose(waiting, recording.cpu_waiting, atol=1e-4)


def test_history_shows_who_waited_while_who_ran_and_passes_no_verdict(taking_turns):
    found = findings("--config", taking_turns)
    recording = read_history(taking_turns.parent / "state")
    [present] = found["outcomes"]
    assert (present["name"], present["basis"]) == ("the host without dra", "measured")
    assert present["cost"] == pytest.approx(recording.cpu_waiting.mean(axis=0) @ [5, 1], rel=0.02)
    assert found["helps"] is None
    assert "web waited most" in found["verdict"]
    web = found["pools"][0]
    assert web["busy_while_waiting"] == pytest.approx({"web": 4, "batch": 0.5}, abs=0.1)
    assert web["idle_while_waiting"] == pytest.approx(3.5, abs=0.1)
    assert web["suggested_min_cpus"] <= 2 < 5 <= web["suggested_max_cpus"]
    assert web["suggested_min_memory_bytes"] == 2 << 30


def test_it_says_when_dra_would_not_help(tmp_path):
    found = findings("--config", record(tmp_path, STEADY))
    assert found["helps"] is False
    assert found["verdict"].startswith("dra would not help here")


def test_hours_with_and_without_dra_are_measured_apart(tmp_path):
    record(tmp_path, TAKING_TURNS[:3])
    found = findings("--config", record(tmp_path, TAKING_TURNS[:7], dry_run=False))
    ours, without = found["outcomes"]
    assert (ours["name"], without["name"]) == ("dra", "the host without dra")
    assert (ours["duration_s"], without["duration_s"]) == pytest.approx((60, 20), abs=2)
    assert found["helps"] is None


def test_a_simulation_claims_no_gain_while_any_rival_is_cheaper(taking_turns):
    cpus_only = taking_turns.with_name("cpus-only.yaml")
    cpus_only.write_text(taking_turns.read_text().replace("memory: 16GiB, ", ""))
    found = findings(cpus_only)
    ours, fixed, unsplit = (outcome["cost"] for outcome in found["outcomes"])
    assert unsplit <= ours < fixed / 2
    assert found["helps"] is False
    assert found["verdict"].startswith("In this simulation")


def test_pools_that_share_are_set_beside_the_kernels_controls_and_get_no_limits(tmp_path):
    policy = record(tmp_path, [(3, 6)] * 3, exclusive=False)
    recorded, simulated = findings("--config", policy), findings(policy)
    assert [one["name"] for one in simulated["outcomes"]][:3] == [
        "dra",
        "no controls",
        "kernel weights",
    ]
    for web, _ in (recorded["pools"], simulated["pools"]):
        assert (web["mean_cpus"], web["suggested_max_cpus"]) == (pytest.approx(8), None)
    assert recorded["pools"][0]["idle_while_waiting"] < 0.1
    replayed = json.loads(call("simulate", "--recorded", "--config", policy, "--json").stdout)
    waiting = {row["policy"]: row["waiting_by_pool"]["web"] for row in replayed["results"]}
    assert waiting["kernel-none"] > 1.5 * waiting["kernel-weights"]
    assert waiting["kernel-none"] > 1.5 * waiting["dra"]
    assert "no verdict" in replayed["note"]


def test_a_scenario_of_public_traces_takes_their_folder(tmp_path):
    (tmp_path / "autothrottle_bursty.txt").write_text("5\n9\n")
    refusal = call("report", "web-mix", "--traces", tmp_path, exit_code=78)
    assert "needs autothrottle_diurnal.txt" in refusal.stderr


def test_last_narrows_the_span(taking_turns):
    assert findings("--config", taking_turns, "--last", "30s")["duration_s"] == pytest.approx(
        30, abs=2
    )


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            texts.append(data)

    tags, texts = [], []
    scenario = tmp_path / f"{HOSTILE}.yaml"
    scenario.write_text(record(tmp_path, TAKING_TURNS[:5], batch=HOSTILE).read_text())
    call("report", scenario, "--output", tmp_path / "page.html")
    Reader().feed((tmp_path / "page.html").read_text())
    assert {f"dra report: {HOSTILE}", HOSTILE} <= set(texts)
    sources = [attributes["src"] for tag, attributes in tags if "src" in attributes]
    assert len(sources) == 3
    assert all(source.startswith("data:image/svg+xml") for source in sources)
    assert not [tag for tag, attributes in tags if "href" in attributes or "onerror" in attributes]


def test_one_row_of_history_makes_a_page(tmp_path):
    policy = record(tmp_path, STEADY[:2])
    call("report", "--config", policy, "--last", "100ms", "--output", tmp_path / "page.html")
    assert "under ten minutes" in (tmp_path / "page.html").read_text()


def test_without_history_it_says_how_to_get_some(tmp_path):
    (tmp_path / "dra.yaml").write_text("state_dir: state\npools: {web: {unit: web.slice}}")
    for command in (["report"], ["simulate", "--recorded"]):
        result = call(*command, "--config", tmp_path / "dra.yaml", exit_code=1)
        assert "records it while it runs" in result.stderr


def test_the_page_never_replaces_another_kind_of_file(taking_turns):
    before = taking_turns.read_text()
    for output in (taking_turns, "-"):
        call("report", "--config", taking_turns, "--output", output, exit_code=2)
    assert taking_turns.read_text() == before


def test_a_replay_tries_an_edit_and_a_smaller_host(taking_turns):
    def costs(old, new):
        candidate = taking_turns.with_name("candidate.yaml")
        candidate.write_text(taking_turns.read_text().replace(old, new))
        output = call("simulate", "--recorded", "--config", candidate, "--json").stdout
        assert "estimates" in output
        return {row["policy"]: row["cost"] for row in json.loads(output)["results"]}

    as_is = costs("", "")
    assert as_is["dra"] < as_is["static"] / 2
    assert costs("cpus: 8", "cpus: 4")["dra"] > 2 * as_is["dra"]
    assert costs("weight: 5", "weight: 5, cpus: {max: 2}")["dra"] > 2 * as_is["dra"]


def test_a_pause_is_not_taken_for_the_set_up_without_dra(tmp_path):
    (tmp_path / "state").mkdir()
    orders = {"version": 1, "content": {"overrides": {"all_paused": True}}}
    (tmp_path / "state/overrides.json").write_text(json.dumps(orders))
    found = findings("--config", record(tmp_path, TAKING_TURNS[:4], dry_run=False))
    assert found["moves"] == 0
    assert [outcome["name"] for outcome in found["outcomes"]] == ["dra"]


def test_it_says_how_often_each_objective_was_met(tmp_path):
    policy = record(tmp_path, STEADY[:2])
    (tmp_path / "latency").write_text("0.02")
    goal = "latency: {file: latency, under: 50ms, max_age: 1h}"
    policy.write_text(policy.read_text().replace("weight: 5,", f"weight: 5, {goal},"))
    (tmp_path / "demand.csv").write_text("time,pool,cpu\n0,web,1\n300,web,1\n")
    call("run", "--config", policy)
    (objective,) = findings("--config", policy)["objectives"]
    assert objective == {"pool": "web", "under_s": pytest.approx(0.05), "met_ratio": 1}
    call("report", "--config", policy, "-o", tmp_path / "page.html")
    assert "under 50 ms" in (tmp_path / "page.html").read_text()


def test_a_replay_gives_a_pattern_the_pools_that_it_matched(tmp_path):
    policy = record(tmp_path, STEADY, batch="tenant-a.slice")
    policy.write_text(
        policy.read_text().replace("'tenant-a.slice': {", "t: {unit: tenant-*.slice, ")
    )
    assert list(recorded_scenario(policy, 0).config.pools) == ["web", "tenant-a.slice"]
