"""A status report as Prometheus metrics."""

import socket
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from io import BytesIO
from typing import Any, get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_daemon.control.look import Mode, PoolState
from dra_daemon.events import Resource
from dra_daemon.service.listener import read_until
from dra_daemon.service.protocol import PoolReport, StatusReport
from dra_daemon.units import parse_cpu_list

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MAX_REQUEST_BYTES = 8192
_ALERTED_EVENTS = (
    "write_failed",
    "policy_failed",
    "save_failed",
    "backlog_failed",
    "latency_failed",
)
"""Shown from zero, or `increase()` would miss the first one."""

_PER_POOL: dict[str, tuple[str, Callable[[PoolReport], Any]]] = {
    "weight": ("The weight in force.", lambda pool: pool.weight),
    "measured": ("0 while the pool's unit or cgroup is stopped.", lambda pool: pool.measured),
    "exclusive": ("1 with CPUs of its own, 0 if it shares.", lambda p: p.cpus and p.cpus.exclusive),
    "cpus": ("CPUs that dra means it to run on.", lambda pool: pool.cpus and pool.cpus.count),
    "clear_cpus": ("Those kept clear of lighter pools.", lambda p: p.cpus and p.cpus.clear),
    "fenced": ("1 while a fence keeps it off some CPUs.", lambda p: p.cpus and p.cpus.fenced),
    "kernel_weight": (
        "The kernel weight that dra means it to have; 0 for the idle class.",
        lambda pool: pool.cpus and pool.cpus.kernel_weight,
    ),
    "live_cpus": (
        "CPUs that the pool may really run on.",
        lambda pool: pool.cpus and len(parse_cpu_list(pool.cpus.live_ids)),
    ),
    "min_cpus": ("The fewest CPUs allowed.", lambda pool: pool.cpus and pool.cpus.min),
    "max_cpus": ("The most CPUs allowed.", lambda pool: pool.cpus and pool.cpus.max),
    "cpu_busy_seconds_total": ("CPU time used.", lambda pool: pool.busy_total_s),
    "cpu_waiting_seconds_total": ("Time spent waiting for CPUs.", lambda p: p.waiting_total_s),
    "memory_limit_bytes": (
        "Memory given; in a dry run, would be given.",
        lambda pool: pool.memory and pool.memory.limit_bytes,
    ),
    "memory_used_bytes": ("Memory in use.", lambda pool: pool.memory and pool.memory.used_bytes),
    "memory_working_set_bytes": (
        "Memory in use, without idle cache.",
        lambda pool: pool.memory and pool.memory.working_set_bytes,
    ),
    "memory_stall_ratio": (
        "The share of time stalled on memory.",
        lambda pool: pool.memory and pool.memory.waiting,
    ),
    "stalled": (
        "1 while stalled at a memory limit that dra may not raise.",
        lambda pool: pool.memory and pool.memory.stalled,
    ),
    "backlog": ("The application's own queue length.", lambda pool: pool.backlog),
    "effective_weight": (
        "The weight as its latency objective has raised or lowered it.",
        lambda pool: pool.objective and pool.weight * pool.objective.urgency,
    ),
    "latency_seconds": (
        "The objective's quantile, over ten seconds.",
        lambda pool: pool.objective and pool.objective.latency_s,
    ),
    "latency_objective_seconds": (
        "What that must stay under.",
        lambda pool: pool.objective and pool.objective.under_s,
    ),
    "objective_judged_seconds_total": (
        "Time in which the latency was known.",
        lambda pool: pool.objective and pool.objective.judged_s,
    ),
    "objective_met_seconds_total": (
        "Time in which it met the objective.",
        lambda pool: pool.objective and pool.objective.met_s,
    ),
    "learned_ratio": ("From 0, all prior, to 1, learned.", lambda pool: pool.learned),
}


def render(report: StatusReport | None) -> bytes:
    """None stands for a daemon that has stopped."""
    registry = CollectorRegistry()
    registry.register(_Snapshot(report))
    return generate_latest(registry)


def serve_page(page: Callable[[], bytes], connection: socket.socket) -> None:
    try:
        request = read_until(connection, b"\r\n\r\n", _MAX_REQUEST_BYTES)
    except ValueError:
        return

    class Handler(BaseHTTPRequestHandler):
        def handle(self) -> None:
            self.rfile.close()
            self.rfile = BytesIO(request)
            self.handle_one_request()

        def do_GET(self) -> None:
            if self.path.partition("?")[0] != "/metrics":
                self.send_error(HTTPStatus.NOT_FOUND, explain="Metrics are at /metrics")
                return
            body = page()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", _CONTENT_TYPE)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any, **__: Any) -> None:
            """A calm host logs nothing."""

    Handler(connection, ("", 0), None)  # type: ignore[arg-type]


class _Snapshot(Collector):
    def __init__(self, report: StatusReport | None) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        yield _single("running", "1, and 0 after the daemon has stopped.", bool(self._report))
        if self._report:
            yield from _daemon_metrics(self._report)
            yield from _pool_metrics(self._report)


def _daemon_metrics(report: StatusReport) -> Iterator[Metric]:
    service = report.service
    yield _family(
        "info",
        "The version, backend, policy and the hash of the policy in force.",
        ("version", "backend", "policy", "policy_hash"),
        [(service.version, service.backend, report.policy, service.config_digest, 1)],
    )
    modes = [(mode, mode == report.mode) for mode in get_args(Mode)]
    yield _family("mode", "1 for the mode that dra is in.", ("mode",), modes)
    yield _single("last_look_timestamp_seconds", "When the loop last sampled.", report.time_s)
    yield _single("looks_total", "Samples taken.", service.looks)
    yield _single("last_reload_successful", "0 after a refused reload.", not service.reload_error)
    yield _single("policy_fallback", "1 while the reactive rule stands in.", report.fallback)
    yield _single("host_cpus", "CPUs to share out.", report.host_cpus)
    yield _single("host_memory_bytes", "The host's memory.", report.host_memory_bytes)
    moves = dict.fromkeys(get_args(Resource), 0) | service.move_counts
    yield _family(
        "moves_total", "Moves made or, in a dry run, logged.", ("resource",), moves.items()
    )
    events = dict.fromkeys(_ALERTED_EVENTS, 0) | service.event_counts
    yield _family(
        "events_total", "Events, suppressed repeats included.", ("event",), events.items()
    )


def _pool_metrics(report: StatusReport) -> Iterator[Metric]:
    actual = {pool.name: pool.state for pool in report.pools}
    actual |= dict.fromkeys(report.missing_pools, "missing")
    states = [
        (pool, state, state == own)
        for pool, own in actual.items()
        for state in (*get_args(PoolState), "missing")
    ]
    yield _family("pool_state", "1 for the state that the pool is in.", ("pool", "state"), states)
    for name, (meaning, read) in _PER_POOL.items():
        rows = [(pool.name, read(pool)) for pool in report.pools]
        yield _family(f"pool_{name}", meaning, ("pool",), rows)


def _single(name: str, meaning: str, value: float) -> Metric:
    return _family(name, meaning, (), [(value,)])


def _family(
    name: str, meaning: str, labels: tuple[str, ...], rows: Iterable[tuple[Any, ...]]
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"dra_{name}", meaning, labels=labels)
    for *label_values, value in rows:
        if value is not None:
            family.add_metric(label_values, float(value))
    return family
