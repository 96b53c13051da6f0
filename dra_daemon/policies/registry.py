"""Policies by name, imported only when used."""

from pkgutil import resolve_name

from dra_daemon.policies.interface import PolicyFactory

POLICIES = {
    "dra": "dra_daemon.policies.dra:dra",
    "frl": "dra_daemon.policies.frl:Frl",
    "reactive": "dra_daemon.policies.simple:Reactive",
    "static": "dra_daemon.policies.simple:Static",
}


def policy_named(name: str) -> PolicyFactory:
    factory: PolicyFactory = resolve_name(POLICIES[name])
    return factory
