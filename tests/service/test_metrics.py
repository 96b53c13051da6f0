import http.client
import json
import re
import socket
from pathlib import Path

import msgspec
import yaml
from prometheus_client.parser import text_string_to_metric_families

from dra_daemon.service.metrics import render
from dra_daemon.service.protocol import MemoryReport, ObjectiveReport, StatusReport
from support.daemon import eventually

ROOT = Path(__file__).parents[2]


def samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def value(page, name, **labels):
    (found,) = (one.value for one in samples(page) if (one.name, one.labels) == (name, labels))
    return found


def get(port, path, address="127.0.0.1"):
    connection = http.client.HTTPConnection(address, port, timeout=10)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_the_textfile_and_the_listener_follow_the_daemon(site):
    textfile = site.folder / "dra.prom"
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        site.write(metrics={"textfile": "dra.prom", "port": port})
        daemon = site.start()
        daemon.await_event("metrics_failed")
    site.dra("pause")
    digest = site.status()["service"]["config_digest"]
    with socket.create_connection(("127.0.0.1", port)) as slow:
        slow.sendall(b"GET /met")
        status, page = get(port, "/metrics")
    assert (status, value(page, "dra_mode", mode="paused")) == (200, 1)
    assert sum(value(page, "dra_pool_cpus", pool=pool) for pool in ("web", "batch")) == 8
    assert digest in page
    assert get(port, "/")[0] == 404

    site.write(policy="nonsense")
    site.dra("reload", code=78)
    eventually(lambda: value(textfile.read_text(), "dra_last_reload_successful") == 0)
    daemon.stop()
    assert [(one.name, one.value) for one in samples(textfile.read_text())] == [("dra_running", 0)]
    assert len(daemon.events()) == len(daemon.lines)


def test_alerts_dashboard_and_docs_name_only_metrics_that_exist(site):
    site.start()
    report = msgspec.convert(site.status(), StatusReport)
    name = 'a"} 1\nforged{b="\\'
    cpus = msgspec.structs.replace(report.pools[0].cpus, clear=1, kernel_weight=100)
    objective = ObjectiveReport(0.99, 0.05, "met", 0.02, 1, 10, 9)
    memory = MemoryReport(2, 2, 1, 3, 1, 1, 0.0, False)
    pool = msgspec.structs.replace(
        report.pools[0], name=name, cpus=cpus, objective=objective, memory=memory, backlog=1.0
    )
    page = render(msgspec.structs.replace(report, pools=(pool,))).decode()
    assert value(page, "dra_pool_backlog", pool=name) == 1

    (group,) = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())["groups"]
    dashboard = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
    queries = [rule["expr"] for rule in group["rules"]]
    queries += [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [variable["query"] for variable in dashboard["templating"]["list"]]
    selectors = re.findall(r"\b(dra_\w+)(\{.*?\})?", "\n".join(queries))
    assert len(selectors) > 20
    exported = samples(page)
    for metric, selector in selectors:
        labels = set(re.findall(r'(\w+)="(.*?)"', selector))
        assert any(one.name == metric and labels <= one.labels.items() for one in exported), metric

    documented = re.findall(r"`(dra_\w+)", (ROOT / "docs/monitoring.md").read_text())
    assert set(documented) == {one.name for one in exported}


def test_the_listener_binds_only_to_the_address_named(site):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
        site.write(metrics={"port": port, "address": "127.0.0.2"})
        daemon = site.start()
        site.status()
        assert value(get(port, "/metrics", "127.0.0.2")[1], "dra_running") == 1
    assert not daemon.events("metrics_failed")
