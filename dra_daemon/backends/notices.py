"""Events that every real backend reports in the same words."""

from dra_daemon.events import Event


def stood_down(pool: str, why: str) -> Event:
    message = f"Leaving {pool} alone: {why}. Restart dra to have it manage the pool again."
    return Event("stood_down", message, {"pool": pool, "reason": why}, "warning")
