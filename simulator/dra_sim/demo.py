"""`dra simulate demo`: watch a fence follow load on a small simulated host."""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from dra_daemon.arrays import Floats
from dra_daemon.backends.interface import IDLE, Holdings
from dra_daemon.control.look import Look
from dra_sim import output
from dra_sim.rules.table import variants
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
    """A web tier with rush hours, a database, and batch work that fills the host."""
    return {
        "web": Tenant(20, 0.002, s.wave(0.3, 6, 120)),
        "db": Tenant(8, 0.01, 0.5 + s.cron(1.5, 80, 20, 10)),
        "batch": Tenant(1, 1.0, s.steady(16), clump=None, piles_up=False),
    }


DEMO = Recipe("demo", 16, _tenants, duration_s=240.0, warmup_s=0.0, exclusive=False)


class _View:
    """Where each pool may run now, sums for each column of the chart, and the latest moves."""

    def __init__(self, pools: Sequence[str], width: int) -> None:
        self._pools = pools
        columns = max(10, min(80, width - 26))
        self._seconds = np.zeros(columns)
        self._allowed, self._busy = np.zeros((2, len(pools), columns))
        self._moves: deque[str] = deque(maxlen=MOVES_SHOWN)
        self._now = Holdings((frozenset(range(DEMO.cpus)),) * len(pools), ())
        self.time_s = 0.0

    def note(self, look: Look) -> None:
        sample = look.sample
        column = int(self.time_s / DEMO.duration_s * len(self._seconds))
        self._seconds[column] += sample.elapsed_s
        self._allowed[:, column] += [len(cpus) * sample.elapsed_s for cpus in sample.holdings.cpus]
        self._busy[:, column] += sample.cpu_busy * sample.elapsed_s
        self.time_s, self._now = sample.time_s, look.allocation
        self._moves += (
            f"{self.time_s:6.1f} s  {e.message}" for e in look.events if e.name == "move"
        )

    def render(self) -> Group:
        cpu_map, chart = Table.grid(padding=(0, 1)), Table.grid(padding=(0, 1))
        for row, (pool, colour) in enumerate(zip(self._pools, COLOURS, strict=True)):
            cpus = self._now.cpus[row]
            squares = " ".join("■" if cpu in cpus else "·" for cpu in range(DEMO.cpus))
            cpu_map.add_row(
                pool, squares, "idle class" * (self._now.weight(row) == IDLE), style=colour
            )
            chart.add_row(pool, "uses", self._bars(self._busy[row]), style=colour)
        kept_clear = DEMO.cpus * self._seconds - self._allowed[-1]
        chart.add_row("fence", "keeps clear", self._bars(kept_clear), style="bold")
        moves = [*self._moves, *[""] * (MOVES_SHOWN - len(self._moves))]
        return Group(
            Text(f"At {self.time_s:3.0f} s each pool may run on", "bold"),
            cpu_map,
            Text("\nCPUs over time", "bold"),
            chart,
            Text("\nLatest moves", "bold"),
            *(Text(move, no_wrap=True, overflow="ellipsis") for move in moves),
        )

    def _bars(self, cpu_seconds: Floats) -> str:
        ratios = cpu_seconds / np.maximum(self._seconds, 1e-9) / DEMO.cpus
        return "".join(BARS[int(bar)] for bar in np.ceil(ratios * (len(BARS) - 1) - 1e-9))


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
    rivals = [run(scenario, name) for name in (*variants("kernel"), "static")]
    output.print_table(scenario, [managed, *rivals])
