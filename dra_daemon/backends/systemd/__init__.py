"""Pools that are systemd units, set over D-Bus so that systemd stays their only writer."""

from dra_daemon.backends.systemd.backend import SystemdBackend

__all__ = ["SystemdBackend"]
