"""Compare dra with the peer rules on the memory suite, and mark the target met or missed."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import argparse
from functools import partial
from statistics import geometric_mean

from msgspec.structs import replace

from dra_sim.memory.development import DEVELOPMENT
from dra_sim.memory.recipe import PEERS
from dra_sim.memory.reported import REPORTED
from dra_sim.parallel import in_parallel
from dra_sim.rules import Rule
from dra_sim.rules.table import rules, variants
from dra_sim.run import run
from dra_sim.scenario import Scenario

MEAN_TARGET, WORST_TARGET = 0.5, 1.0
# So that the development suite never meets the random numbers of the reported one.
DEVELOPMENT_SEED = 100


def costs_of(scenario: Scenario, policy: str) -> dict[bool, float]:
    """The cheapest variant's, by whether dra's rescue is beneath it. dra always has it."""
    family = [rule for name in variants(policy) if isinstance(rule := rules()[name], Rule)]
    alone = min(run(scenario, rule).cost for rule in family)
    if policy not in PEERS:
        return {False: alone, True: alone}
    return {False: alone, True: min(run(scenario, replace(r, kind="own")).cost for r in family)}


def report(title: str, costs: dict[str, dict[str, float]]) -> list[float]:
    columns = list(next(iter(costs.values())))
    ratios = [row["dra"] / min(row[peer] for peer in PEERS) for row in costs.values()]
    print(f"\n{title}\n{'':22}{''.join(f'{name:>14}' for name in columns)}   dra / best peer")
    for (name, row), ratio in zip(costs.items(), ratios, strict=True):
        print(f"{name:22}{''.join(f'{value:14.2f}' for value in row.values())}{ratio:18.2f}")
    print(f"geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--develop", action="store_true", help="use the development suite")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shown-stall", type=float, default=1.0, help="PSI as a share of stall")
    parser.add_argument("--processes", type=int, help="default: one per CPU")
    arguments = parser.parse_args()
    suite, seed = (DEVELOPMENT, DEVELOPMENT_SEED) if arguments.develop else (REPORTED, 0)
    scenarios = {
        name: recipe.scenario(seed + arguments.seed).with_simulation(
            shown_stall=arguments.shown_stall
        )
        for name, recipe in suite.items()
    }
    jobs = {
        (name, policy): partial(costs_of, scenario, policy)
        for policy in (*PEERS, "dra-unlearned", "dra")
        for name, scenario in scenarios.items()
    }
    costs = dict(zip(jobs, in_parallel([*jobs.values()], arguments.processes), strict=True))

    def table(rescued: bool, *own: str) -> dict[str, dict[str, float]]:
        return {n: {p: costs[n, p][rescued] for p in (*PEERS, *own)} for n in scenarios}

    report("Cost per second, with no rescue beneath the peers", table(False, "dra"))
    ratios = report("Like for like: dra's rescue beneath all", table(True, "dra-unlearned", "dra"))
    learned = geometric_mean(
        costs[name, "dra"][True] / costs[name, "dra-unlearned"][True] for name in scenarios
    )
    print(f"learning costs {learned:.2f} of the priors alone")
    print()
    for label, value, target in (
        ("geometric mean", geometric_mean(ratios), MEAN_TARGET),
        ("worst scenario", max(ratios), WORST_TARGET),
    ):
        verdict = "met" if value <= target else "MISSED"
        print(f"{verdict:6}  memory, {label}: {value:.2f} like for like; target {target:.2f}")


if __name__ == "__main__":
    main()
