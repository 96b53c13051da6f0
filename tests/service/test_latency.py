import json

import numpy as np
import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from dra_daemon.config.schema import Latency
from dra_daemon.service.history.reader import read_history
from dra_daemon.service.latency import LatencyReader, LatencyReading
from dra_daemon.service.objectives import is_waiting_the_cause, next_urgency
from dra_daemon.storage import write_atomically
from support.daemon import POOLS, eventually

GOAL = Latency(url="http://localhost/metrics", metric="took", under=0.05)
SUMMARY = b"""took{quantile="0.5",path="/a"} 0.01
took{quantile="0.99",path="/a"} 0.04
took{quantile="0.99",path="/b"} 0.08
took{quantile="0.99",path="/c"} NaN
took_count{path="/a"} %d
"""


class Service:
    def __init__(self):
        self._registry = CollectorRegistry()
        self._took = Histogram("took", "", ["path"], registry=self._registry)

    def serve(self, seconds, requests=100):
        for number in range(requests):
            self._took.labels(number % 2).observe(seconds)
        return generate_latest(self._registry)


def test_a_histogram_shows_the_last_seconds_and_not_its_whole_life():
    service, reader = Service(), LatencyReader()
    assert reader.interpret(GOAL, service.serve(5, 10_000), 0) == (None,) * 4
    for now_s in range(1, 20):
        reading = reader.interpret(GOAL, service.serve(0.2 if now_s == 13 else 0.02), now_s)
    assert 0.1 < reading.window_s <= 0.25
    assert 0.01 < reading.recent_s <= 0.025
    assert reading.requests_per_s == pytest.approx(100)
    for now_s in range(20, 32):
        reading = reader.interpret(GOAL, service.serve(0, 0), now_s)
    assert reading == (None, None, None, 0)

    restarted = Service()
    assert reader.interpret(GOAL, restarted.serve(0.02), 32).window_s is None
    assert reader.interpret(GOAL, restarted.serve(60), 33).window_s == pytest.approx(20)


def test_a_summary_counts_its_slowest_series_and_a_gauge_is_taken_as_it_is():
    reader = LatencyReader()
    reader.interpret(GOAL, SUMMARY % 0, 0)
    assert reader.interpret(GOAL, SUMMARY % 60, 2) == pytest.approx((0.08, 0.08, 0.1, 30))
    assert reader.interpret(replace(GOAL, metric='took{path="/a"}'), SUMMARY % 90, 3)[0] == 0.04
    assert reader.interpret(GOAL, b"took 0.3", 4) == (0.3, 0.3, pytest.approx(0.375), None)


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        (b"other 1", "has no took"),
        (b'took{quantile="0.9"} 1', "for the quantile 0.99"),
        (b"took -1", "from 0"),
        (b'took_bucket{le="1"} 1', "Inf"),
        (b'took_bucket{le="+Inf"} NaN', "finite"),
        (b"took_bucket 1", "label `le`"),
        (b'took_bucket{le="0.01"} 1\ntook_bucket{le="+Inf"} 1', "buckets end below"),
    ],
)
def test_a_page_that_cannot_tell_is_refused(page, complaint):
    reader = LatencyReader()
    with pytest.raises(ValueError, match=complaint):
        [reader.interpret(GOAL, page, now_s) for now_s in (0, 1)]


def test_a_sleep_is_told_from_a_queue():
    slow = LatencyReading(0.1, 0.1, 0.1, requests_per_s=500)
    assert is_waiting_the_cause(0.065, slow, busy=2, waiting=8)
    assert not is_waiting_the_cause(0.065, slow, busy=2, waiting=0.3)


def test_urgency_climbs_fast_falls_slowly_and_stops_where_it_frees_nothing():
    def after(seconds, urgency, *situation):
        for _ in range(seconds):
            urgency = next_urgency(urgency, *situation)
        return urgency

    assert after(3, 1, 2, True, True) > 7
    assert 0.5 < after(3, 1, 0.5, True, True) < 1
    assert after(600, 50, 0.5, True, True) < 0.1
    assert after(600, 50, 0.5, True, False) == pytest.approx(1)
    assert after(30, 500, 2, False, True) == pytest.approx(1)


def test_the_weight_follows_the_objective_and_falls_back_without_a_source(site):
    source = site.folder / "latency"
    write_atomically(source, b"0.2")
    web = {"workload": {"job": "50ms"}, "latency": {"file": "latency", "under": "50ms"}}
    web["latency"]["max_age"] = "1h"
    site.write(exclusive=False, interval="200ms", pools=POOLS | {"web": web})
    daemon = site.start()
    assert daemon.await_event("objective_missed")["pool"] == "web"
    eventually(lambda: site.pool("web")["objective"]["urgency"] > 10)
    assert site.pool("web")["weight"] == 10
    assert "p99 under 50 ms is missed, at 200.0 ms" in site.dra("explain")
    eventually(
        lambda: json.loads(site.dra("explain", "--json"))["fences"]["pools"][0]["weight"] > 10
    )

    write_atomically(source, b"0.01")
    daemon.await_event("objective_met")
    assert "p99 under 50 ms" in site.dra("status")
    source.unlink()
    web["latency"]["max_age"] = "1s"
    site.write(exclusive=False, pools=POOLS | {"web": web})
    site.dra("reload")
    daemon.await_event("latency_failed")
    assert site.pool("web")["objective"].items() >= {"state": "no source", "urgency": 1}.items()
    daemon.stop()
    history = read_history(site.state_dir)
    assert np.nanmax(history.latency_s[:, 0]) == pytest.approx(0.2)
    assert (history.weight[:, 0] == 10).all()
    assert np.isnan(history.latency_objective_s[:, 1]).all()
