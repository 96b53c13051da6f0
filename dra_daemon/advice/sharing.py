"""Where the weights of pools that share CPUs cannot have the effect that they suggest."""

from collections.abc import Iterator
from itertools import combinations

from dra_daemon.advice.finding import Finding
from dra_daemon.backends.interface import Host, PoolFacts
from dra_daemon.config.schedule import variants
from dra_daemon.config.schema import OTHER, Config


def sharing_findings(config: Config, host: Host) -> Iterator[Finding]:
    names = [name for name in config.pools if config.shares(name)]
    hours = list(variants(config))
    weights = {name: [variant.pools[name].weight for variant in hours] for name in names}
    if names and all(own == weights[names[0]] for own in weights.values()):
        yield _nothing_to_fence(config, host, names)
    for name in names:
        if config.pools[name].latency and all(own >= weights[name] for own in weights.values()):
            message = (
                f"Pool {name} has an objective, but no lighter pool to fence. Raise its weight."
            )
            yield Finding("warning", "room", message)
    present = [facts for facts in host.pools if facts.name in weights and facts.can_weigh]
    # One pair of pools stands for all that lie in the same two cgroups.
    apart = {
        frozenset(branches): (one.name, another.name, *branches)
        for one, another in combinations(present, 2)
        if weights[one.name] != weights[another.name] and (branches := _branches(one, another))
    }
    for name, another_name, branch, another_branch in apart.values():
        yield Finding(
            "warning",
            "lacks",
            f"Pool {name} lies in {branch}, and {another_name} in {another_branch}. The kernel "
            "compares the weights of those two, which dra does not set, so only a fence separates "
            "the pools. Make one of the two a pool, or move a pool to a top-level slice or cgroup.",
        )


def _nothing_to_fence(config: Config, host: Host, names: list[str]) -> Finding:
    if len(names) > 1:
        cause, fix = "The pools that share CPUs have equal weights", "Raise those that matter more"
    else:
        cause, fix = f"Only pool {names[0]} shares CPUs", "Add a pool of another weight"
    if OTHER not in config.pools and any(facts.name == OTHER for facts in host.pools):
        fix += f", or give everything unlisted a weight, as in `{OTHER}: {{weight: 0.5}}`"
    has_other_work = any(pool.memory or name not in names for name, pool in config.pools.items())
    message = f"{cause}, so there is no fence to move. {fix}."
    return Finding("note" if has_other_work else "warning", "room", message)


def _branches(one: PoolFacts, another: PoolFacts) -> tuple[str, str] | None:
    """The two ancestors at which their paths part. None if a pool itself is one of the two."""
    levels = zip(one.ancestors, another.ancestors, strict=False)
    return next(
        ((left.name, right.name) for left, right in levels if left.name != right.name), None
    )
