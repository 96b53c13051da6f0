import json
import math
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from dra_daemon.service.history.reader import read_history
from dra_daemon.service.trial.blocks import COST, Trial
from dra_daemon.service.trial.contrast import student_quantile
from support.daemon import POOLS, eventually


def synthetic(seed, duration_s, effect=1.0, hangover=0.0):
    """Bursty load with a trend, a slow wave, and a rhythm as long as a pair of blocks."""
    random, level, was_on = Random(seed), 0.0, []
    trial = Trial(duration_s, "off", 0, random)
    for now_s in range(5, duration_s + 1, 5):
        level = 0.9 * level + random.gauss(0, 0.15)
        waves = sum(math.sin(math.pi * now_s / half_s) for half_s in (trial.block_s, 1500))
        cost = math.exp(level + 0.15 * waves + now_s / duration_s) * random.expovariate(1)
        was_on.append(trial.is_on)
        cost *= (effect if trial.is_on else 1) + hangover * (was_on[-2:] == [False, True])
        trial.record({COST: cost}, now_s, 5)
        trial.advance(now_s)
    return trial.report(0)


@pytest.mark.parametrize("duration_s", [360, 7200])
def test_of_a_hundred_trials_with_no_difference_at_most_ten_claim_one(duration_s):
    outcomes = Counter(synthetic(seed, duration_s).outcome for seed in range(100))
    assert outcomes["no difference"] >= 90


@pytest.mark.parametrize(("effect", "outcome"), [(0.5, "helps"), (2, "hurts")])
def test_a_true_difference_is_found_even_if_switching_on_costs_something(effect, outcome):
    outcomes = Counter(synthetic(seed, 7200, effect, hangover=50).outcome for seed in range(20))
    assert outcomes[outcome] >= 18


@pytest.mark.parametrize(("freedom", "tabled"), [(5, 2.571), (9, 2.262), (29, 2.045)])
def test_the_interval_is_students(freedom, tabled):
    assert student_quantile(freedom) == pytest.approx(tabled, rel=2e-3)


def test_a_trial_from_dry_run_goes_live_in_half_of_its_blocks_and_back(site):
    site.write(speed=150, dry_run=True, exclusive=False)
    daemon = site.start()
    assert "no trial" in site.dra("trial", code=1)
    text = site.dra("trial", "--for", "6m")
    report = json.loads(site.dra("trial", "--json"))
    assert (report["state"], report["measured_pairs"]) == ("finished", 6)
    assert [pool["name"] for pool in report["pools"]] == list(POOLS)
    assert all(words in text for words in ("The trial has ended", "waiting tasks", "CPUs used"))
    assert (site.status()["mode"], site.confined()) == ("dry-run", set())
    daemon.stop()
    history = read_history(site.state_dir)
    live_s = sum(
        history.elapsed_s[one.rows].sum() for one in history.spans if one.setting.mode == "live"
    )
    assert live_s == pytest.approx(180, abs=15)
    assert {event["level"] for event in daemon.events()} == {"info"}


def test_against_weights_the_other_blocks_have_weights_but_no_fence(site):
    site.write(speed=150, exclusive=False, pools=POOLS | {"web": {"weight": 8, "cpus": {"max": 8}}})
    daemon = site.start()
    site.dra("trial", "--for", "6m", "--against", "weights")
    assert site.status()["mode"] == "live"
    daemon.stop()
    history = read_history(site.state_dir)
    assert (history.kernel_weight[5:, 0] == 800).all()
    assert ((history.cpus[:, 1] == 8) & (history.kernel_weight[:, 1] == 100)).sum() >= 170
    assert 'weights_only":true' not in "".join(map(Path.read_text, site.state_dir.glob("*.json")))


@pytest.mark.parametrize("ending", ["trial --cancel", "reload", "pause web", "restore"])
def test_any_order_ends_a_trial_without_a_verdict(site, ending):
    site.write(dry_run=True)
    site.start()
    site.dra("trial", "--for", "20m", "--no-wait")
    assert "a trial is running" in site.dra("trial", "--for", "1h", code=1)
    eventually(lambda: site.status()["mode"] == "live")
    assert "a trial is running" in site.dra("status")
    site.dra(*ending.split())
    assert "has no verdict" in site.dra("trial")
    assert (site.status()["mode"], site.confined()) == ("dry-run", set())


@pytest.mark.parametrize("signal", ["terminate", "kill"])
def test_what_a_trial_set_does_not_outlast_the_daemon_even_on_hold(site, signal):
    site.write(dry_run=True, on_exit="hold")
    daemon = site.start()
    site.dra("trial", "--for", "20m", "--no-wait")
    eventually(lambda: site.confined() and (site.state_dir / "trial.json").exists())
    getattr(daemon.process, signal)()
    daemon.wait()
    if signal == "kill":
        site.dra("restore", "--after-exit", SERVICE_RESULT="start-limit-hit")
    else:
        assert not site.confined()
    site.start()
    assert "cancelled" in site.dra("trial")
    assert (site.status()["mode"], site.confined()) == ("dry-run", set())


def test_a_trial_that_could_show_nothing_is_refused(site):
    daemon = site.start("--dry-run")
    assert "without --dry-run" in site.dra("trial", "--for", "1h", code=1)
    daemon.stop()
    site.start()
    assert "share CPUs" in site.dra("trial", "--for", "1h", "--against", "weights", code=1)
    assert "from 2m to 7d" in site.dra("trial", "--for", "5s", code=2)
    assert "no trial is running" in site.dra("trial", "--cancel", code=1)
    site.dra("pause")
    assert "dra is paused" in site.dra("trial", "--for", "1h", code=1)
