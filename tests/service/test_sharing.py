"""What the commands, metrics and history show of pools that share CPUs."""

import datetime
import json

import click
import msgspec
import pytest

from dra_daemon.cli.core_map import core_map
from dra_daemon.service.fence_verdicts import fence_verdicts
from dra_daemon.service.history.reader import read_history
from dra_daemon.service.metrics import render
from dra_daemon.service.protocol import Fence, FenceReport, StatusReport
from support.daemon import POOLS, eventually

FENCED = POOLS | {"web": POOLS["web"] | {"cpus": {"min": 3}}}


def map_rows(site):
    lines = core_map(msgspec.convert(site.status(), StatusReport), 80)[2:]
    return {name: "".join(cells) for name, *cells in (click.unstyle(one).split() for one in lines)}


def test_every_surface_shows_the_fence_and_the_kernel_weights(site):
    site.write(exclusive=False, pools=FENCED)
    daemon = site.start()
    assert daemon.await_event("started")["exclusive"] == ""
    report = msgspec.convert(site.status(), StatusReport)
    web, batch = (pool.cpus for pool in report.pools)
    assert (web.count, web.fenced, web.kernel_weight, web.clear) == (8, False, 800, 8 - batch.count)
    assert (batch.fenced, batch.max, batch.clear) == (True, 5, None)
    page = render(report).decode()
    assert 'dra_pool_fenced{pool="batch"} 1' in page
    assert 'dra_pool_kernel_weight{pool="web"} 800' in page
    assert "Kept clear" in site.dra("status")
    rows = map_rows(site)
    assert (rows["web"], rows["batch"].count(".") >= 3) == ("#" * 8, True)

    text = site.dra("explain", "web")
    assert all(
        words in text for words in ("fence of batch (weight 1)", "Rules for web", "To itself")
    )
    assert json.loads(site.dra("explain", "--json"))["markets"] == []
    daemon.stop()
    history = read_history(site.state_dir)
    assert history.spans[0].setting.shared == ("web", "batch")
    assert (history.kernel_weight[-1, 0], history.cpus[-1, 0]) == (800, 8)
    moment = datetime.datetime.fromtimestamp(history.time_s[-1]).isoformat()
    assert "fence of batch" in site.dra("explain", "batch", "--at", moment)


def test_a_dry_run_shows_what_it_would_set_beside_what_is_set(site):
    site.write(exclusive=False, pools=FENCED, dry_run=True)
    site.start()
    web, batch = (pool["cpus"] for pool in site.status()["pools"])
    assert (web["kernel_weight"], batch["fenced"], batch["live_ids"]) == (800, True, "0-7")
    assert web["live_kernel_weight"] != 800
    assert site.dra("status").count("Really") == 2


def test_a_pin_sets_a_fence_and_a_pause_holds_it(site):
    site.write(exclusive=False)
    site.start()
    site.dra("pin", "batch", "--cpus", "3")
    eventually(lambda: site.pool("batch")["cpus"]["live_ids"] == site.pool("batch")["cpus"]["ids"])
    assert (site.pool("batch")["cpus"]["count"], site.pool("web")["cpus"]["count"]) == (3, 8)
    assert "batch is pinned" in site.dra("explain", "batch")
    site.dra("pause", "batch")
    site.dra("unpin")
    assert site.pool("batch")["cpus"]["count"] == 3
    assert "batch: it is paused" in site.dra("explain", "batch")


def test_an_exclusive_pool_trades_with_all_that_share(site):
    site.write(exclusive=False, pools=POOLS | {"db": {"exclusive": True, "cpus": {"min": 2}}})
    daemon = site.start()
    assert daemon.await_event("started")["exclusive"] == "db"
    rows = map_rows(site)
    assert rows["exclusive"].count("D") == rows["web"].count(".") >= 2
    explanation = json.loads(site.dra("explain", "--json"))
    assert [one["pool"] for one in explanation["markets"][0]["pools"]] == ["(shared)", "db"]
    assert [one["pool"] for one in explanation["fences"]["pools"]] == ["web", "batch"]
    assert "CPUS" in site.dra("check")


def fence(pool, tier, held=4, change=0, **figures):
    values = {"gain": 1.0, "loss": 2.0, "harm": 3.0, "relief": 0.5, "idle": False} | figures
    weight = 20 if tier == 0 else 1
    return Fence(
        pool, "live", held, 1, 8, 1, 0, 0.1, change=change, weight=weight, tier=tier, **values
    )


@pytest.mark.parametrize(
    ("lighter", "expected"),
    [
        ([], "There is no fence"),
        ([fence("b", 1)], "stays at 8 of 16 CPUs. One unit more is worth 1.00 to b and costs"),
        ([fence("b", 1, change=-1)], "closes to 6 of 16 CPUs. One unit less costs b 2.00 and is"),
        ([fence("b", 1, held=8)], "It may open no further."),
        ([fence("b", 1), fence("c", 1)], "worth 1.00 to b and c and costs a (weight 20) 3.00."),
    ],
)
def test_a_verdict_gives_the_figures_and_weights_that_decided(lighter, expected):
    report = FenceReport(2, 8, (fence("a", 0, held=8), *lighter))
    assert expected in " ".join(fence_verdicts("live", report, None))
