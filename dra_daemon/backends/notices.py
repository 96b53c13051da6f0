"""Events that every real backend reports in the same words."""

from dra_daemon.events import Event


def second_writer(pool: str, why: str | None) -> Event:
    """`why` is None once the second writer's value is gone."""
    if why is None:
        return Event("took_over", f"Managing {pool} again: the other value is gone", {"pool": pool})
    return stood_down(pool, why, " dra returns once that value is gone, or on `dra reload`.")


def stood_down(pool: str, why: str, outlook: str = "") -> Event:
    message = f"Leaving {pool} alone: {why.removesuffix('.')}.{outlook}"
    return Event("stood_down", message, {"pool": pool, "reason": why}, "warning")
