"""The Debian package, on a host that has never seen dra."""

import re
import subprocess
import time
from pathlib import Path

import pytest

from support.guest import CGROUPS, POLICY, cpus, disjoint, settings, sh, show, until, weight

PROJECT = Path(__file__).parents[2]
POOLS = ("web.slice", "batch.slice")
LIVE_POLICY = """\
# Edited by the operator.
exclusive: true
pools:
  web: {unit: web.slice, weight: 10, memory: {min: 64MiB}}
  batch: {unit: batch.slice}
"""
PACKAGE = "dpkg --install dist/dra_*.deb"


def type_in(command):
    started_s = time.monotonic()
    output = sh(f"cd {PROJECT}; exec 2>&1; {command}")
    print(f"$ {command}  # {time.monotonic() - started_s:.1f} s\n{output}")
    return output


def is_split():
    return disjoint(*POOLS)


def own_files():
    found = sh(
        "find /etc /opt /run /usr/bin /usr/lib /usr/local /usr/share /var/lib -name python3 -prune "
        r"-o \( -name dra -o -name _dra -o -name 'dra[.-]*' -o -name '*-dra.*' \) -print -prune"
    )
    return sorted(found.split())


@pytest.fixture(autouse=True)
def workload(guest):
    for pool in POOLS:
        guest.run("exec sleep infinity", pool)
    yield
    guest.stop(*POOLS)
    sh("dpkg --purge dra")


def readme_steps():
    section = (PROJECT / "README.md").read_text().partition("\n## On a real host\n")[2]
    blocks = re.findall(r"```sh\n(.*?)```", section.partition("\n## ")[0], re.DOTALL)
    return [line for block in blocks for line in block.splitlines()]


def test_the_readme_word_for_word(guest):
    before, files_before = settings(), own_files()

    def in_dry_run(output):
        assert "web" in output
        assert re.search("dry.run", output, re.IGNORECASE)
        assert settings() == before

    def reported(_):
        assert "web" in (PROJECT / "report.html").read_text()
        assert settings() == before

    def stopped(_):
        assert settings() == before
        assert guest.events("split")

    def mentions(*words):
        def check(output):
            assert all(word in output for word in words)

        return check

    expectations = [
        ("apt-get install", mentions("Setting up dra")),
        ("dra init", mentions("web.slice", "batch.slice")),
        ("dra check", mentions("Left to move", "dbus.service", "OK")),
        ("dra status", in_dry_run),
        ("dra report", reported),
        ("dra trial --for", mentions("trial")),
        ("dra trial", mentions("trial")),
        ("dra reload", lambda _: until(lambda: weight("web.slice") > weight("batch.slice"))),
        ("dra explain", mentions("web", "batch")),
        ("dra pin", lambda _: until(lambda: len(cpus("web.slice")) == 4)),
        ("systemctl stop", stopped),
        ("apt-get purge", mentions("Purging")),
    ]
    for step in readme_steps():
        output = type_in(step)
        if expectations and expectations[0][0] in step:
            expectations.pop(0)[1](output)
    assert not expectations
    assert (settings(), own_files()) == (before, files_before)


@pytest.mark.slow
def test_an_upgrade_under_load_keeps_the_policy_and_the_split(guest):
    before, files_before = settings(), own_files()
    type_in(PACKAGE)
    assert "This is the sample" in type_in("systemctl start dra; dra check")
    assert settings() == before
    POLICY.write_text(LIVE_POLICY)
    type_in("systemctl reload dra")
    load = guest.burn("web.slice", 1)
    until(is_split)
    old_pid = show("dra", "MainPID")

    sizes = set()
    with subprocess.Popen(PACKAGE, shell=True, cwd=PROJECT) as upgrade:
        while upgrade.poll() is None:
            sizes.update(len(cpus(pool)) for pool in POOLS)
            time.sleep(0.05)
    assert upgrade.returncode == 0
    assert max(sizes) < len(cpus(CGROUPS))
    assert show("dra", "MainPID") not in ("0", old_pid)
    assert POLICY.read_text() == LIVE_POLICY
    guest.stop(load)
    # The new daemon must know the split from the originals.
    type_in("systemctl stop dra")
    assert settings() == before

    check_that_a_bad_policy_never_leaves_the_host_half_managed(before)

    POLICY.write_text(LIVE_POLICY + "on_exit: hold\n")
    type_in("systemctl start dra")
    until(is_split)
    type_in("dpkg --remove dra")
    assert settings() == before
    assert POLICY.exists()
    type_in("dpkg --purge dra")
    assert own_files() == files_before


def check_that_a_bad_policy_never_leaves_the_host_half_managed(before):
    configure = "/var/lib/dpkg/info/dra.postinst configure"
    type_in("systemctl start dra")
    until(is_split)
    old_pid = show("dra", "MainPID")

    POLICY.write_text(LIVE_POLICY + "dry_rn: true\n")
    assert "keeps running" in type_in(configure)
    assert show("dra", "MainPID") == old_pid

    POLICY.write_text(LIVE_POLICY.replace("batch.slice", "batch.slice, cpus: {min: 4000}"))
    assert "did not restart" in type_in(configure)
    assert settings() == before
