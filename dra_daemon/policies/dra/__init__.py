"""The default policy: a learned marginal value per pool and resource, and one exchange."""

from dra_daemon.policies.dra.traders import Traders as dra

__all__ = ["dra"]
