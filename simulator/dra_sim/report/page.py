"""The report as one HTML page that loads nothing else."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape

from dra_daemon.service.text import counted, format_clock, format_duration
from dra_daemon.units import format_size
from dra_sim.report.charts import Charts
from dra_sim.report.findings import Findings, PoolFindings, meanwhile
from dra_sim.report.story import Story

_MOST_CHARTED_POOLS = 16
_MOVES_LISTED = 20
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2733; background: white;
       max-width: 66rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { margin-top: 2.2rem } h3 { margin: 1.2rem 0 0 }
.note { color: #5b6774 } img { width: 100% }
.verdict { font-size: 1.2rem; padding: .8rem 1rem; border-left: 5px solid #e0703a;
           background: #fdf3ed }
.verdict.helps { border-color: #3f9160; background: #edf7f0 }
.verdict.unknown { border-color: #7aa6d6; background: #eff4fa }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #dde3e9; text-align: left;
         vertical-align: top }
th, td:first-child { overflow-wrap: normal }
"""


def page_of(story: Story, findings: Findings) -> str:
    charts = Charts(story)
    span = format_duration(findings.duration_s)
    if story.dated:
        span += f" up to {format_clock(story.time_s[-1], with_date=True)}"
    facts = [span, counted(story.host_cpus, "CPU"), counted(findings.moves, "move")]
    if story.dry_run:
        facts.append("dra is not live, so allocations are what it would have made")
    costs = [
        (one.name, f"{one.cost:.2f}", f"{one.basis} over {format_duration(one.duration_s)}")
        for one in findings.outcomes
    ]
    tone = {True: "helps", False: "no-help", None: "unknown"}[findings.helps]
    waits = [
        (pool.name, f"{pool.mean_waiting:.2f}", meanwhile(pool))
        for pool in findings.pools
        if pool.mean_waiting >= 0.005
    ]
    objectives = [
        (one.pool, f"under {1000 * one.under_s:.4g} ms", f"{one.met_ratio:.1%} of the time")
        for one in findings.objectives
    ]
    moves = [
        (format_clock(move.time_s) if story.dated else f"{move.time_s:.1f}s", move.message)
        for move in reversed(story.moves[-_MOVES_LISTED:])
    ]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>dra report: {escape(story.title)}</title>
<style>{_STYLE}</style>
<h1>dra report: {escape(story.title)}</h1>
<p class="note">{escape(" · ".join(facts))}</p>
<p class="verdict {tone}">{escape(findings.verdict)}</p>
{_table(("Set-up", "Cost a second", "Basis"), costs)}
<p class="note">Cost is weight × waiting tasks, plus the transfer cost of each unit moved.
{escape(story.note)}</p>
{_picture(charts.host(), "Weighted waiting and moves over time")}
<h2>Who waited while who ran</h2>
{_table(("Pool", "Tasks waiting", "Meanwhile"), waits) if waits else "<p>Nobody waited.</p>"}
<h2>Pools</h2>
{_pool_table(findings.pools)}
{_table(("Pool", "Latency objective", "Met"), objectives) if objectives else ""}
<h2>Demand against allocation</h2>
{_pool_sections(story, findings, charts)}
<h2>Latest moves</h2>
{_table(("Time", "Move"), moves) if moves else "<p>None.</p>"}
</html>
"""


def _pool_table(pools: Sequence[PoolFindings]) -> str:
    """Without the columns that no pool has."""
    rows = [_pool_row(pool) for pool in pools]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = _table(headings, ([row[heading] or "–" for heading in headings] for row in rows))
    if not any(heading.startswith("Suggested") for heading in headings):
        return table
    return f"""{table}
<p class="note">A suggested minimum is what the pool used three quarters of the time, and a
maximum is a quarter above its peak. Where a pool often waited, its real peak may be higher.</p>"""


def _pool_row(pool: PoolFindings) -> dict[str, str]:
    least, most = pool.suggested_min_memory_bytes, pool.suggested_max_memory_bytes
    cpus = f"min {pool.suggested_min_cpus}, max {pool.suggested_max_cpus}"
    memory = f"min {format_size(least or 0)}, max {format_size(most)}" if most else ""
    return {
        "Pool": pool.name,
        "Weight": f"{pool.weight:g}",
        "CPUs in use": f"{pool.mean_busy_cpus:.1f}",
        "CPUs it may run on": f"{pool.mean_cpus:.1f}" if pool.mean_cpus else "",
        "Best fixed CPUs": str(pool.best_fixed_cpus or ""),
        "Suggested cpus": cpus if pool.suggested_max_cpus else "",
        "Suggested memory": memory,
    }


def _pool_sections(story: Story, findings: Findings, charts: Charts) -> str:
    def importance(row: int) -> float:
        pool = findings.pools[row]
        return pool.weight * pool.mean_waiting + pool.mean_busy_cpus

    rows = sorted(range(len(story.pools)), key=importance, reverse=True)
    sections = [
        f"<h3>{escape(story.pools[row])}</h3>\n"
        + _picture(
            charts.pool(row, [curve for curve in story.curves if curve.pool == story.pools[row]]),
            f"Demand, allocation and learned value of {story.pools[row]}",
        )
        for row in sorted(rows[:_MOST_CHARTED_POOLS])
    ]
    if len(rows) > _MOST_CHARTED_POOLS:
        sections.append(f'<p class="note">Only the {_MOST_CHARTED_POOLS} busiest are drawn.</p>')
    return "\n".join(sections)


def _picture(svg: str, description: str) -> str:
    data = b64encode(svg.encode()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(
        ["<table>", line("th", headings), *(line("td", row) for row in rows), "</table>"]
    )
