"""Settings of the paper's policy."""

from dra_daemon.config.section import Section


class FrlSettings(Section, frozen=True):
    pass
