"""Weights and limits that depend on the weekday and the time of day."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cache
from typing import TypeVar

from msgspec.structs import asdict, replace

from dra_daemon.config.schema import Config, CpuLimits, MemoryLimits, Pool, Rule
from dra_daemon.config.section import Section
from dra_daemon.config.values import MINUTES_PER_DAY, Days, TimeOfDay

_MINUTES_PER_WEEK = 7 * MINUTES_PER_DAY
_WHOLE_WEEK = (1 << _MINUTES_PER_WEEK) - 1

_Limits = TypeVar("_Limits", CpuLimits, MemoryLimits)


def scheduled(config: Config, wall_time_s: float) -> Config:
    """The policy in force at that moment; `config` itself when no rule applies."""
    if not any(pool.schedule for pool in config.pools.values()):
        return config
    return _config_at(config, _minute_of_week(wall_time_s, config.timezone))


def variants(config: Config) -> Iterator[Config]:
    """The policy as written, then each one that its schedules produce."""
    yield config
    rules = (rule for pool in config.pools.values() for rule in pool.schedule)
    for minute in _distinct_minutes(rules):
        if (variant := _config_at(config, minute)) is not config:
            yield variant


def pool_variants(pool: Pool) -> Iterator[tuple[str, Pool]]:
    """As `variants`, for one pool, with a time when each holds, such as `mon 22:00`."""
    yield "", pool
    for minute in _distinct_minutes(pool.schedule):
        if (variant := _pool_at(pool, minute)) is not pool:
            yield _describe(minute), variant


def _minute_of_week(wall_time_s: float, timezone: str | None) -> int:
    from zoneinfo import ZoneInfo

    zone = ZoneInfo(timezone) if timezone else None
    # When the clocks go back, time stands still through the repeated hour, so that no window
    # opens or closes twice.
    while (local := datetime.fromtimestamp(wall_time_s, zone)).fold:
        wall_time_s -= 60
    return local.weekday() * MINUTES_PER_DAY + local.hour * 60 + local.minute


def _describe(minute: int) -> str:
    day, time = divmod(minute, MINUTES_PER_DAY)
    return f"{Days([day]).written()} {TimeOfDay(time).written()}"


@cache
def _window(days: Days, start: int, end: int) -> int:
    """One bit for each minute of the week, set while the window is open."""
    length = end - start if end > start else end - start + MINUTES_PER_DAY
    bits = sum(((1 << length) - 1) << (day * MINUTES_PER_DAY + start) for day in days)
    return (bits | bits >> _MINUTES_PER_WEEK) & _WHOLE_WEEK


def _distinct_minutes(rules: Iterable[Rule]) -> list[int]:
    """The first minute of the week for each combination of open windows."""
    groups = [_WHOLE_WEEK]
    for window in {_window(rule.days, rule.start, rule.end) for rule in rules}:
        groups = [part for group in groups for part in (group & window, group & ~window) if part]
    return sorted((group & -group).bit_length() - 1 for group in groups)


def _config_at(config: Config, minute: int) -> Config:
    pools = {name: _pool_at(pool, minute) for name, pool in config.pools.items()}
    unchanged = all(pools[name] is pool for name, pool in config.pools.items())
    return config if unchanged else replace(config, pools=pools)


def _pool_at(pool: Pool, minute: int) -> Pool:
    for rule in pool.schedule:
        if _window(rule.days, rule.start, rule.end) >> minute & 1:
            pool = replace(
                pool,
                weight=rule.weight or pool.weight,
                cpus=pool.cpus and _overlaid(pool.cpus, rule.cpus),
                memory=pool.memory and _overlaid(pool.memory, rule.memory),
            )
    return pool


def _overlaid(limits: _Limits, changes: Section) -> _Limits:
    return replace(limits, **{name: value for name, value in asdict(changes).items() if value})
