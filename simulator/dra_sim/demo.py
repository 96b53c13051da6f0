"""`dra simulate demo`: watch dra manage a small simulated host."""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from dra_daemon.control.look import Look
from dra_sim import output
from dra_sim.run import run
from dra_sim.scenario import Scenario
from dra_sim.suite.public import PublicTraces
from dra_sim.suite.recipe import Recipe, Tenant, Tenants
from dra_sim.suite.shapes import Shapes

PLAY_S = 8.0
FRAME_S = 0.1
MOVES_SHOWN = 5
BARS = " ▁▂▃▄▅▆▇█"
COLOURS = ("cyan", "magenta", "yellow")


def _tenants(s: Shapes, _: PublicTraces) -> Tenants:
    """A web tier with rush hours, a database, and batch work in between."""
    return {
        "web": Tenant(8, 0.02, s.wave(1, 9, 120)),
        "db": Tenant(4, 0.02, 1.5 + s.cron(2.5, 80, 20, 10)),
        "batch": Tenant(1, 0.2, s.wave(1, 8, 120, 0.5)),
    }


DEMO = Recipe("demo", 16, _tenants, duration_s=240.0, warmup_s=0.0)


class _View:
    """Sums of CPUs held and busy in each column of the chart, and the latest moves."""

    def __init__(self, pools: Sequence[str], width: int) -> None:
        self._pools = pools
        columns = max(10, min(80, width - 26))
        self._seconds = np.zeros(columns)
        self._held, self._busy = np.zeros((2, len(pools), columns))
        self._moves: deque[str] = deque(maxlen=MOVES_SHOWN)
        self._owners: Sequence[frozenset[int]] = [frozenset()] * len(pools)
        self.time_s = 0.0

    def note(self, look: Look) -> None:
        sample = look.sample
        column = int(self.time_s / DEMO.duration_s * len(self._seconds))
        self._seconds[column] += sample.elapsed_s
        self._held[:, column] += [len(cpus) * sample.elapsed_s for cpus in sample.holdings.cpus]
        self._busy[:, column] += sample.cpu_busy * sample.elapsed_s
        self.time_s, self._owners = sample.time_s, look.allocation.cpus
        self._moves += (
            f"{self.time_s:6.1f} s  {e.message}" for e in look.events if e.name == "move"
        )

    def render(self) -> Group:
        chart, cpu_map = Table.grid(padding=(0, 1)), [Text("· ")] * DEMO.cpus
        seconds = np.maximum(self._seconds, 1e-9)
        tallest = max((self._held / seconds).max(), 0.75 * DEMO.cpus)
        for row, (pool, colour) in enumerate(zip(self._pools, COLOURS, strict=True)):
            held, busy = (
                "".join(BARS[int(bar)] for bar in np.ceil(sums[row] / seconds / tallest * 8 - 1e-9))
                for sums in (self._held, self._busy)
            )
            chart.add_row(pool, "holds", held, f"{len(self._owners[row]):2} CPUs", style=colour)
            chart.add_row("", "uses", busy, "", style=f"dim {colour}")
            for cpu in self._owners[row]:
                cpu_map[cpu] = Text(f"{pool[0]} ", f"reverse {colour}")
        moves = [*self._moves, *[""] * (MOVES_SHOWN - len(self._moves))]
        return Group(
            Text.assemble(f"At {self.time_s:3.0f} s the CPUs belong to  ", *cpu_map, "\n"),
            chart,
            Text("\nLatest moves", "bold"),
            *(Text(move, no_wrap=True, overflow="ellipsis") for move in moves),
        )


def show(scenario: Scenario) -> None:
    console = output.plain_console()
    view = _View(list(scenario.config.pools), console.width)
    console.print(f"dra is managing a simulated host. {DEMO.summary}\n")
    with Live(view.render(), console=console, auto_refresh=False) as live:
        began_s, frames = time.monotonic(), 0

        def draw(look: Look) -> None:
            nonlocal frames
            view.note(look)
            due_s = view.time_s / DEMO.duration_s * PLAY_S
            if console.is_terminal and due_s >= frames * FRAME_S:
                frames += 1
                time.sleep(max(0.0, began_s + due_s - time.monotonic()))
                live.update(view.render(), refresh=True)

        managed = run(scenario, "dra", [draw])
        live.update(view.render(), refresh=True)
    console.print("" if console.is_terminal else "\n")
    fixed = run(scenario, "static")
    output.print_table(
        scenario, [managed, fixed, run(scenario, "reactive"), run(scenario, "shared")]
    )
    split = ", ".join(f"{pool} {cpus}" for _, pool, cpus, _ in fixed.timeline())
    console.print(
        f"dra costs {managed.cost / fixed.cost:.1%} of the best fixed split ({split}).",
        style="bold",
    )
