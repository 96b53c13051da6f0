"""Compare `exclusive: true` with the best fixed split, in the clocked guest."""

import argparse
from statistics import fmean

from guests import Run, make
from scenarios import ALL
from scores import Record

DRA = "dra-exclusive"
SPLITS = {"shop": "split-6-4-1", "tenants": "split-4-4-3", "builds": "split-5-6"}
"""Each does best on its scenario's arrivals in a queue model."""
SCORED_S = (24, 36)
"""dra starts at 0, knowing nothing. A split only needs queues to form."""
LEAD_IN_S = 2


def run_of(name, contender, seed):
    first_s = 0 if contender == DRA else SCORED_S[0] - LEAD_IN_S
    return Run(name, ALL[name], contender, seed, "6.12", first_s, SCORED_S[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", default=[*SPLITS])
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    seeds = range(1, arguments.seeds + 1)
    print("| Scenario | Best fixed split | dra | Ratio |\n|---|--:|--:|--:|")
    for name in arguments.names:
        runs = [[run_of(name, one, seed) for seed in seeds] for one in (SPLITS[name], DRA)]
        for boot in zip(*runs, strict=True):
            make(boot)
        fixed, own = (fmean(Record(run).score(*SCORED_S).cost for run in some) for some in runs)
        print(f"| `{name}` | {fixed:,.1f} | {own:,.1f} | {own / fixed:.2f} |")


if __name__ == "__main__":
    main()
