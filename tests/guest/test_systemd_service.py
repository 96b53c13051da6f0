"""Patterns, trials and the metrics' address, on real units."""

import fcntl
import json
import socket
import struct
from urllib.request import urlopen

import pytest

from support.guest import cpus, settings, sh, until, weight

pytestmark = pytest.mark.slow
_SIOCSIFADDR = 0x8916


def pools():
    return [pool["name"] for pool in json.loads(sh("dra status --json"))["pools"]]


def test_tenants_come_and_go_and_a_trial_leaves_a_dry_run_as_it_was(guest):
    guest.slices("batch.slice", "tenant-a.slice")
    guest.slices("tenant-b.slice", start=False)
    before = settings()
    tenants = {"unit": "tenant-*.slice", "weight": 5, "cpus": {"min": 1}}
    guest.start_dra({"dry_run": True, "pools": {"t": tenants, "batch": {"unit": "batch.slice"}}})
    assert pools() == ["batch", "tenant-a.slice", "other"]
    sh("systemctl start tenant-b.slice")
    until(lambda: "tenant-b.slice" in pools())

    sh("dra trial --for 2m --no-wait")
    until(lambda: weight("tenant-b.slice") == 500 and len(cpus("batch.slice")) == 6, 60)
    sh("systemctl stop tenant-b.slice")
    until(lambda: guest.events("trial_ended"), 150)
    assert json.loads(sh("dra trial --json"))["state"] == "finished"
    assert pools() == ["batch", "tenant-a.slice", "other"]
    until(lambda: settings() == before)


def test_metrics_on_a_named_address_reach_only_the_scrapers_admitted(guest):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("10.9.0.1"))
        fcntl.ioctl(control, _SIOCSIFADDR, request)
    guest.slices("web.slice")
    metrics = {"port": 9745, "address": "10.9.0.1"}
    guest.start_dra({"dry_run": True, "metrics": metrics, "pools": {"web": {"unit": "web.slice"}}})
    assert pools() == ["web", "other"]
    assert "IPAddressAllow" in sh("dra check")
    with pytest.raises(OSError, match="timed out"):
        urlopen("http://10.9.0.1:9745/metrics", timeout=2)
    try:
        sh("systemctl set-property dra IPAddressAllow=10.9.0.0/24")
        assert "IPAddressAllow" not in sh("dra check")
        with urlopen("http://10.9.0.1:9745/metrics", timeout=10) as page:
            assert b"dra_running 1" in page.read()
    finally:
        sh("rm -r /etc/systemd/system.control/dra.service.d; systemctl daemon-reload")
