"""The CPU suite as one picture."""

from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

MARKS = {"curve": ("D", "#d9822b", "hand-set curve"), "shared": ("|", "#222222", "no partition")}


def plot(ratios: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """`ratios` is by scenario, then policy: its cost ÷ the best peer's."""
    ordered = dict(sorted(ratios.items(), key=lambda item: item[1]["dra"]))
    ordered["geometric mean"] = {
        name: geometric_mean(max(row[name], 1e-3) for row in ratios.values())
        for name in ("dra", *MARKS)
    }
    names, own = list(ordered), [row["dra"] for row in ordered.values()]
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, own, 0.65, color=["#6fa8dc"] * len(ratios) + ["#2f6fab"], label="dra")
    for name, (marker, colour, label) in MARKS.items():
        values = [row[name] for row in ordered.values()]
        size = 24 if marker == "D" else 120
        axes.scatter(values, names, size, colour, marker=marker, label=label, zorder=3)
    axes.axvline(1.0, color="#777777", label="best peer")
    axes.axvline(0.4, color="#777777", linestyle=":", label="target for the mean")
    axes.invert_yaxis()
    axes.margins(y=0.02)
    axes.secondary_yaxis("right").set_ticks(range(len(own)), [f"{ratio:.2f}" for ratio in own])
    axes.set_xlabel("Cost ÷ the best peer rule's in that scenario (lower is better)")
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    # Fixed ids and no date, so that equal results give an equal file.
    with matplotlib.rc_context({"svg.hashsalt": "dra", "svg.fonttype": "none"}):
        figure.savefig(path, dpi=130, metadata={"Date": None})
