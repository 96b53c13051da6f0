"""Mistakes that span several keys and show without a host."""

from collections.abc import Mapping

from dra_daemon.config.schedule import pool_variants
from dra_daemon.config.schema import OTHER, Config, Pool, ScheduledCpus, ScheduledMemory
from dra_daemon.config.shapes import keys_of
from dra_daemon.config.targets import TARGET_KEYS, check_targets, require_targets
from dra_daemon.config.wording import closest, quoted, suggest
from dra_daemon.errors import PolicyKeyError


def check_rules(config: Config) -> None:
    _check_backend(config.backend)
    is_scenario = config.simulation is not None or config.backend == "simulated"
    for name, pool in config.pools.items():
        _check_name(name, pool, is_scenario)
        _check_limits(name, pool)
    if not is_scenario:
        require_targets(config)
        if OTHER in config.pools and not any(pool.unit for pool in config.pools.values()):
            problem = "only a policy of systemd units has this pool. Remove it, or rename it."
            raise PolicyKeyError(("pools", OTHER), problem)
    check_targets(config)
    _check_percentages(config)
    for name in config.frl.rules:
        if name not in (*config.pools, OTHER):
            problem = f"there is no such pool. {suggest(name, config.pools)}"
            raise PolicyKeyError(("frl", "rules", name), problem)
    if config.timezone:
        _check_timezone(config.timezone)


def _check_backend(name: str) -> None:
    known = keys_of(Config)["backend"][1].meta("examples")
    if name not in known:
        from importlib.metadata import entry_points

        if name not in entry_points(group="dra.backends").names:
            problem = f"unknown backend {quoted(name)}. {suggest(name, known)}"
            raise PolicyKeyError(("backend",), problem)


def _check_name(name: str, pool: Pool, is_scenario: bool) -> None:
    # A scenario may describe the unlisted work itself.
    if name == OTHER and (
        any(getattr(pool, key) for key in TARGET_KEYS)
        or not (is_scenario or pool == Pool(weight=pool.weight))
    ):
        raise PolicyKeyError(
            ("pools", name),
            f"`{OTHER}` is reserved for everything unlisted, and takes only `weight` (see also "
            "`reserve`). Rename the pool.",
        )
    if name.startswith("/") or {".", ".."} & set(name.split("/")):
        raise PolicyKeyError(("pools", name), "a pool's name cannot be a path. Use a plain word.")


def _check_limits(name: str, pool: Pool) -> None:
    if pool.cpus is None and pool.memory is None:
        raise PolicyKeyError(
            ("pools", name, "cpus"),
            "with CPUs off and no `memory`, nothing is managed. Add `memory`, or remove the pool.",
        )
    if (pool.backlog or pool.latency) and "*" in (pool.unit or ""):
        problem = "one source cannot speak for all that the pattern matches. List this unit apart."
        raise PolicyKeyError(("pools", name, "backlog" if pool.backlog else "latency"), problem)
    for index, rule in enumerate(pool.schedule):
        for resource, unset in (("cpus", ScheduledCpus()), ("memory", ScheduledMemory())):
            if getattr(rule, resource) != unset and getattr(pool, resource) is None:
                raise PolicyKeyError(
                    ("pools", name, "schedule", index, resource),
                    f"the pool does not manage this. Give it `{resource}: {{}}` or limits.",
                )
    _check_order(name, pool, {})


def check_limit_order(config: Config, host_cpus: int, host_memory_bytes: int) -> None:
    """Whether `min: 8` is above `max: 25%` shows only on a host."""
    for name, pool in config.pools.items():
        _check_order(name, pool, {"cpus": host_cpus, "memory": host_memory_bytes})


def _check_order(name: str, pool: Pool, totals: Mapping[str, int]) -> None:
    for when, variant in pool_variants(pool):
        for resource, limits in (("cpus", variant.cpus), ("memory", variant.memory)):
            if limits is None or limits.max is None:
                continue
            least, most, where = limits.min.value, limits.max.value, ""
            if limits.min.is_percent != limits.max.is_percent:
                if not (total := totals.get(resource)):
                    continue
                # Percentages round down, but never to nothing.
                least, most = int(limits.min.of(total)), max(1, int(limits.max.of(total)))
                where = " on this host"
            if least > most:
                key = ("schedule",) if when else (resource, "min")
                raise PolicyKeyError(
                    ("pools", name, *key),
                    f"{f'on {when}, {resource} ' if when else ''}min {limits.min.written()} "
                    f"is above max {limits.max.written()}{where}. Lower min or raise max.",
                )


def _check_percentages(config: Config) -> None:
    for resource in ("cpus", "memory"):
        reserved = getattr(config.reserve, resource)
        total = reserved.value if reserved.is_percent else 0
        for name, pool in config.pools.items():
            limits = getattr(pool, resource)
            if limits and limits.min.is_percent and not pool.optional:
                total += limits.min.value
                if total > 100 + 1e-9:
                    raise PolicyKeyError(
                        ("pools", name, resource, "min"),
                        f"the minimums add up to {total:g}% of the host. Lower some.",
                    )


def _check_timezone(name: str) -> None:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        zones = {zone.lower(): zone for zone in available_timezones()}
        match = closest(name, zones)
        fix = f"Did you mean '{zones[match]}'?" if match else "Write one such as Europe/Berlin."
        raise PolicyKeyError(("timezone",), f"unknown time zone {quoted(name)}. {fix}") from None
