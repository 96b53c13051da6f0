"""The default policy: a learned marginal value per pool and resource, and one exchange."""

from dra_daemon.policies.interface import Policy, Setup


def dra(setup: Setup) -> Policy:
    """Imports only the kind that this host needs."""
    if setup.slots:
        from dra_daemon.policies.dra.slots import SlotDra

        return SlotDra(setup)

    from dra_daemon.policies.dra.traders import Traders

    return Traders(setup)
