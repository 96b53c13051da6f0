"""A kernel booted without PSI, and with CPU 7 isolated."""

import pytest

from support.guest import SLICES, cpus, is_managed, is_split, sh, three_pools, until


@pytest.mark.parametrize("schedstat", [True, False])
def test_it_carries_on_and_says_what_it_lacks(guest, schedstat):
    guest.slices(*SLICES)
    guest.slices("poller.slice", AllowedCPUs="7")
    if not schedstat:
        hidden = "[Service]\nBindReadOnlyPaths=/dev/null:/proc/schedstat\n"
        guest.write("/etc/systemd/system/dra.service.d/test.conf", hidden)
        sh("systemctl daemon-reload")
    guest.start_dra(three_pools())
    until(is_managed)
    guest.burn("web.slice", 6)
    until(lambda: len(cpus("web.slice")) >= 3 and is_split())
    assert set().union(*map(cpus, (*SLICES, "init.scope"))) <= set(range(7))
    assert cpus("poller.slice") == {7}
    lacks = " ".join(event["message"] for event in guest.events("host_lacks"))
    assert "psi=1" in lacks
    assert ("CONFIG_SCHEDSTATS" in lacks) != schedstat
