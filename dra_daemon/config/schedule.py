"""Weights and limits that depend on the weekday and the time of day."""

from dra_daemon.config.schema import Config


def scheduled(config: Config, wall_time_s: float) -> Config:
    """The policy in force at that moment; `config` itself when no rule applies."""
    return config
