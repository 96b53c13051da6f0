"""Advice is valid when followed, and does not mislead."""

import re

import pytest

from dra_daemon.errors import InputError

POOL = "pools:\n  web:\n    unit: web.slice\n"


def refusal(read, text):
    with pytest.raises(InputError) as caught:
        read(text)
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("    cpus: 0-15", "cpus: {max: 8}"),
        ("    cpus: 4", "cpus: {min: 4}"),
        ("    memory: 2G", "memory: {min: 2G}"),
        ("    backlog: http://localhost:80/q", "backlog: {url: http://localhost:80/q}"),
        ("    backlog: /run/queue", "backlog: {file: /run/queue}"),
        ("metrics: 9745", "metrics: {port: 9745}"),
        ("reserve: 1G", "reserve: {memory: 1G}"),
        ("history: off", "history: {enabled: off}"),
    ],
)
def test_the_line_that_is_advised_is_accepted(read, line, advice):
    assert f"`{advice}`" in refusal(read, POOL + line)
    read(POOL + re.sub(r"\S.*", advice, line))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("    memory: lots", "Its keys are: min, max."),
        ("    io_weight: 5", "does not manage I/O"),
        ("    IOWeight: 5", "does not manage I/O"),
        ("    cpu_weight: 5", "Did you mean 'weight'?"),
        ("    cpu_quota: 50%", "CPUQuota="),
        (
            "    cpus: {max: 1.5}",
            "Write 2; to cap the time used at 1.5 CPUs, also set CPUQuota=150%",
        ),
        ("metrics: {address: '10.0.0.1:9745'}", "without the port"),
        ("metrics: {address: '::'}", "Add `port`"),
    ],
)
def test_a_mistake_is_not_taken_for_another(read, line, expected):
    assert expected in refusal(read, POOL + line)
