"""Each scenario's cost beside the best control's, and one fence as it follows load."""

import numpy as np
from matplotlib.figure import Figure
from tables import Results

KERNEL = "6.12"


def draw(names, path):
    results = [Results(name, KERNEL) for name in names]
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    costs, timeline = figure.subplots(1, 2, width_ratios=(1.2, 1))
    places = np.arange(len(results))
    fences = [one.ratio(one.fence) if one.fence else np.nan for one in results]
    costs.bar(
        places - 0.2, np.minimum(fences, 1.5), 0.4, color="#b8c0c8", label="best hand-set fence"
    )
    bars = costs.bar(places + 0.2, [one.ratio("dra") for one in results], 0.4, label="dra")
    costs.bar_label(bars, fmt="%.2f", fontsize=8)
    costs.axhline(1, color="black", linewidth=0.8, label="best kernel control")
    costs.set_xticks(places, names)
    costs.set(ylim=(0, 1.5), title=f"Cost, relative to the best control (Linux {KERNEL})")
    costs.legend(loc="upper center", ncols=3, frameon=False, fontsize=8)

    record = results[0].records["dra"][0]
    *services, batch = record.run.scenario.pools
    seconds = np.arange(record.run.seconds + 1)
    used = sum(np.diff(record.used_s(pool)) for pool in services)
    timeline.stairs(used, seconds, fill=True, color="#f0b860", label="the services use")
    clear = record.run.scenario.cpus - record.cpu_counts(batch)[1:]
    timeline.stairs(clear, seconds, linewidth=1.5, label="kept clear of batch")
    timeline.set(
        xlabel="seconds since dra started", ylabel="CPUs", title=f"The fence in {names[0]}"
    )
    timeline.set_ylim(0, record.run.scenario.cpus + 2)
    timeline.legend(loc="upper left", ncols=2, frameon=False, fontsize=8)
    for axes in (costs, timeline):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
