from datetime import datetime

import pytest

from dra_daemon.config.schedule import scheduled, variants
from dra_daemon.errors import InputError


def policy(*rules):
    return (
        "timezone: Europe/Berlin\npools:\n  batch:\n    unit: batch.slice\n    cpus: {max: 8}\n"
        "    schedule:\n" + "".join(f"      - {{{rule}}}\n" for rule in rules)
    )


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("days", "time", "weight"),
    [
        ("mon-fri", "2026-01-09T21:59:59+01:00", 1),
        ("mon-fri", "2026-01-09T22:00+01:00", 8),
        ("mon-fri", "2026-01-10T08:29+01:00", 8),  # Friday's window, on Saturday
        ("mon-fri", "2026-01-10T08:30+01:00", 1),
        ("mon-fri", "2026-01-10T23:00+01:00", 1),
        ("mon-fri", "2026-01-12T03:00+01:00", 1),
        ("[Saturday, Sun]", "2026-01-12T03:00+01:00", 8),  # across the end of the week
        ("fri..mon", "2026-07-12T20:00Z", 8),  # 22:00 in summer time
    ],
)
def test_a_window_belongs_to_the_day_it_opens(read, days, time, weight):
    config = read(policy(f"days: {days}, from: 22:00, to: 08:30, weight: 8"))
    assert scheduled(config, at(time)).pools["batch"].weight == weight
    assert (scheduled(config, at(time)) is config) == (weight == 1)


@pytest.mark.parametrize(
    ("day", "window", "opens_utc", "minutes"),
    [
        ("2026-03-29", "from: 01:00, to: 04:00", "00:00", 120),
        ("2026-03-29", "from: 02:30, to: 04:00", "01:00", 60),
        ("2026-10-25", "from: 02:00, to: 02:30", "00:00", 30),
        ("2026-10-25", "from: 02:30, to: 04:00", "00:30", 150),
    ],
)
def test_a_window_opens_once_when_the_clocks_change(read, day, window, opens_utc, minutes):
    config = read(policy(f"{window}, weight: 8"))
    times = [at(f"{day}T00:00Z") + 60 * minute for minute in range(-120, 300)]
    opens = at(f"{day}T{opens_utc}Z")
    assert [time for time in times if scheduled(config, time) is not config] == [
        opens + 60 * minute for minute in range(minutes)
    ]


def test_variants_are_the_combinations_that_occur_and_later_rules_win(read):
    config = read(
        policy(
            "days: sat-sun, weight: 2, cpus: {min: 4}",
            "from: 22:00, to: 24:00, weight: 3",
            "days: mon, from: 09:00, to: 10:00, cpus: {max: 2}",
        )
    )
    pools = [variant.pools["batch"] for variant in variants(config)]
    assert sorted((pool.weight, pool.cpus.min.value, pool.cpus.max.value) for pool in pools) == [
        (1, 0, 2),
        (1, 0, 8),
        (2, 4, 8),
        (3, 0, 8),
        (3, 4, 8),
    ]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (["days: mno, weight: 2"], r":7: pools.batch.schedule.0.days: .*'mon'"),
        (["from: 10pm, weight: 2"], "24-hour clock"),
        (["from: 08:00, to: 08:00, weight: 2"], "leave both out"),
        (["days: mon"], "changes nothing"),
        (["memory: {min: 1G}"], "does not manage"),
        (["days: tue, cpus: {min: 4}", "from: 9:00, cpus: {max: 2}"], "on tue 09:00, cpus min 4"),
    ],
)
def test_mistakes(read, rules, message):
    with pytest.raises(InputError, match=message):
        read(policy(*rules))
