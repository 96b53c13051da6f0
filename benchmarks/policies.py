"""Compare dra with every peer rule on the simulated suite of exclusive pools."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import argparse
import sys
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from statistics import geometric_mean

from policies_cache import entry, harder, measure, opening, read, scenario_digest

from dra_daemon.errors import DraError
from dra_sim.parallel import in_parallel
from dra_sim.rules import Rule
from dra_sim.rules.table import cpu_peers, variants
from dra_sim.run import Result
from dra_sim.scenario import Scenario
from dra_sim.suite.development import DEVELOPMENT
from dra_sim.suite.public import MissingTracesError
from dra_sim.suite.reported import SUITE

# So that the development suite never meets the random numbers of the reported one.
DEVELOPMENT_SEED = 1000
HEADER = """\
| Scenario | Best peer | Its cost | dra | Ratio | Without noise | Moves/s |
|---|---|--:|--:|--:|--:|--:|"""


def contest(
    scenario: Scenario, policy: str | Rule, processes: int | None
) -> tuple[Result, Result, Result]:
    """The best peer, the policy, and the policy on exact samples."""
    digest = scenario_digest(scenario)
    paths = {name: entry(digest, name) for name in cpu_peers()}
    cached = {name: known for name, path in paths.items() if (known := read(path))}
    jobs = [
        partial(measure, one, policy) for one in (scenario, scenario.with_simulation(noise=0.0))
    ]
    jobs += [partial(measure, scenario, name, paths[name]) for name in paths if name not in cached]
    own, exact, *peers = in_parallel(jobs, processes)
    return min((*peers, *cached.values()), key=lambda result: result.cost), own, exact


def figure(cost: float) -> str:
    return f"{cost:,.0f}" if cost >= 100 else f"{cost:.1f}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, metavar="DIR", help="the folder of public request traces")
    add("--seed", type=int, help=f"default: 0, or {DEVELOPMENT_SEED} with --develop")
    add("--develop", action="store_true", help="use the development suite")
    add("--fluid", action="store_true", help="fluid work, exact samples and instant moves")
    add("--seconds", type=float, help="play only this much, and score the last two thirds")
    add("--policy", default="dra", help="the policy under test: a name, or MODULE:FACTORY")
    add("--only", action="append", metavar="SCENARIO", help="may be repeated")
    add("--processes", type=int, help="default: one per CPU")
    arguments = parser.parse_args()
    known = DEVELOPMENT if arguments.develop else SUITE
    if unknown := set(arguments.only or ()) - set(known):
        parser.error(f"no scenario {unknown.pop()!r}; use {', '.join(known)}")
    arguments.recipes = [known[name] for name in arguments.only or known]
    if arguments.seed is None:
        arguments.seed = DEVELOPMENT_SEED if arguments.develop else 0
    return arguments


def main() -> None:
    arguments = parse_arguments()
    policy, ratios = arguments.policy, []
    if ":" in policy:
        policy = Rule(resolve_name(policy), "own")
    else:
        variants(policy)
    print(HEADER)
    for recipe in arguments.recipes:
        try:
            scenario = recipe.scenario(arguments.seed, arguments.traces)
        except MissingTracesError:
            if arguments.traces or arguments.only:
                raise
            print(f"{recipe.name} is skipped for want of --traces DIR", file=sys.stderr)
            continue
        if arguments.seconds:
            scenario = opening(scenario, arguments.seconds, arguments.seconds / 3)
        if not arguments.fluid:
            scenario = harder(scenario)
        peer, own, exact = contest(scenario, policy, arguments.processes)
        ratios.append(own.cost / peer.cost)
        costs = f"{figure(peer.cost)} | {figure(own.cost)} | {ratios[-1]:.2f}"
        rest = f"{exact.cost / own.cost - 1:+.0%} | {own.transfers_per_second:.1f}"
        print(f"| `{recipe.name}` | `{peer.policy}` | {costs} | {rest} |", flush=True)
    print(f"\nGeometric mean of the ratios: {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    try:
        main()
    except DraError as error:
        sys.exit(str(error))
