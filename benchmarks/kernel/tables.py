"""The results, as Markdown. A dagger marks a figure that lacks some seeds."""

from math import exp, log, nan
from statistics import fmean

import suite
from contenders import CONTROLS, FENCES, applicable
from scenarios import ALL
from scores import Record


class Results:
    """One scenario on one kernel. Figures are means over the seeds."""

    def __init__(self, name, kernel):
        self.name, self.scenario = name, ALL[name]
        runs = {
            contender: [suite.run_of(name, contender, seed, kernel) for seed in suite.SEEDS[kernel]]
            for contender in applicable(self.scenario, suite.EVERYONE)
        }
        self.records = {
            contender: records
            for contender, some in runs.items()
            if (records := [Record(run) for run in some if run.is_done])
        }
        self.seeds = len(suite.SEEDS[kernel])
        self.scores = {
            contender: [record.score(*suite.SCORED_S) for record in records]
            for contender, records in self.records.items()
        }
        self.control = min((one for one in CONTROLS if one in self.scores), key=self.mean)
        self.fence = min((f for f in FENCES if f in self.scores), key=self.mean, default=None)

    def mean(self, contender, figure="cost"):
        """NaN if it has not run. With equal weights nothing is held back, as under `weights`."""
        if not self.scenario.lightest and contender not in self.scores:
            contender = "weights"
        return fmean([getattr(one, figure) for one in self.scores.get(contender, ())] or [nan])

    def cell(self, contender):
        if contender not in self.scores:
            return ""
        return f"{self.mean(contender):,.1f}{'†' * (len(self.scores[contender]) < self.seeds)}"

    def ratio(self, contender, figure="cost"):
        return self.mean(contender, figure) / self.mean(self.control, figure)

    def of_dra(self, figure):
        return fmean(map(figure, self.records["dra"]))


def show(names, kernel):
    results = [Results(name, kernel) for name in names]
    print(f"\nLinux {kernel}: cost\n")
    _table(
        ("Scenario", *CONTROLS, "Best fence", "dra, prior only", "dra", "dra, by seed"),
        (
            (
                f"`{one.name}`",
                *map(one.cell, CONTROLS),
                one.cell(one.fence),
                one.cell("dra-prior"),
                f"**{one.cell('dra')}**",
                ", ".join(f"{score.cost:.1f}" for score in one.scores["dra"]),
            )
            for one in results
        ),
    )
    print(f"\nLinux {kernel}: dra against the best control\n")
    _table(
        (
            "Scenario",
            "Control",
            "Cost",
            "p99 wait",
            "Spare CPU to batch",
            "From its start, ÷ none",
            "Looks/s",
            "Writes/s",
            "Waiting seen",
        ),
        (
            (
                f"`{one.name}`",
                one.control,
                f"{one.ratio('dra'):.2f}×",
                f"{one.mean('dra', 'p99_wait_ms'):.1f} ms, {one.ratio('dra', 'p99_wait_ms'):.2f}×",
                f"{one.mean('dra', 'spare_share'):.0%}" if one.scenario.saturated else "",
                f"{one.of_dra(Record.whole_cost) / one.mean('none'):.2f}×",
                f"{one.of_dra(Record.looks_per_s):.2f}",
                f"{one.of_dra(Record.writes_per_s):.2f}",
                f"{one.of_dra(Record.seen_share):.2f}×",
            )
            for one in results
        ),
    )
    print(f"\nLinux {kernel}: geometric means of cost ÷ the best control's\n")
    groups = {"Batch saturates": [one for one in results if one.scenario.saturated], "All": results}
    columns = (*FENCES, "dra-prior", "dra")
    _table(
        ("Scenarios", *columns, "dra's p99"),
        (
            (
                label,
                *(f"{geometric_mean(one.ratio(c) for one in group):.2f}" for c in columns),
                f"{geometric_mean(one.ratio('dra', 'p99_wait_ms') for one in group):.2f}",
            )
            for label, group in groups.items()
            if group
        ),
    )


def show_overloads(names):
    for run in filter(lambda run: run.is_done, suite.overloads(names)):
        record, pools = Record(run), run.scenario.pools
        per_weight = run.scenario.cpus / sum(pool.weight for pool in pools)
        worst = min(
            (used_s[10:] - used_s[:-10]).min() / 10 / (pool.weight * per_weight)
            for pool in pools
            for used_s in [record.used_s(pool)]
        )
        print(f"{run.name}, Linux {run.kernel}: no pool got under {worst:.0%} of its share in 10 s")


def geometric_mean(values):
    return exp(fmean(map(log, values)))


def _table(columns, rows):
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for cells in rows:
        print(f"| {' | '.join('' if cell.startswith('nan') else cell for cell in cells)} |")
