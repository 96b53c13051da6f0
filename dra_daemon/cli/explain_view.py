"""An explanation as text."""

from collections.abc import Iterable, Iterator

from dra_daemon.cli.layout import event_lines, heading_line, paragraph, percent, sections, table
from dra_daemon.service.fence_verdicts import fence_verdicts
from dra_daemon.service.protocol import Explanation, Fence, FenceReport, MarketReport, Worth
from dra_daemon.service.text import describe_objective, format_clock
from dra_daemon.service.verdicts import amount, verdicts
from dra_daemon.units import format_size

_MOST_RULES = 6
_WEAKEST_RULE = 0.005
_CURVE_REACH = 4
_BAR_WIDTH = 30


def render(explanation: Explanation, pool: str | None, all_rules: bool) -> str:
    moment = format_clock(explanation.time_s, with_date=True)
    blocks = [paragraph("", f"At {moment}: {explanation.mode}, policy {explanation.policy}")]
    for name, objective in explanation.objectives.items():
        blocks.append(paragraph("", f"{name}: {describe_objective(objective)}."))
    if fences := explanation.fences:
        market = MarketReport("cpu", fences.unit_size, fences.pools)
        heading = heading_line(f"Shared CPUs, in units of {amount(market, 1)}")
        blocks.append([heading, *_fence_table(fences)])
        blocks += _details(market, fence_verdicts(explanation.mode, fences, pool), pool, all_rules)
    for market in explanation.markets:
        name = "CPU" if market.resource == "cpu" else "Memory"
        blocks.append([heading_line(f"{name}, in units of {amount(market, 1)}"), *_table(market)])
        blocks += _details(market, verdicts(explanation, market, pool), pool, all_rules)
    moves = event_lines(explanation.moves, explanation.time_s)
    blocks.append([heading_line("Last moves"), *moves] if moves else ["No recent moves."])
    return sections(*blocks)


def _details(
    market: MarketReport, reasons: Iterable[str], pool: str | None, all_rules: bool
) -> Iterator[list[str]]:
    own = [worth for worth in market.pools if worth.pool == pool]
    notes = (f"{worth.pool}: {worth.note}" for worth in own or market.pools if worth.note)
    yield [line for reason in (*reasons, *notes) for line in paragraph("", reason)]
    if own or all_rules:
        yield from (_rules(worth, all_rules) for worth in own or market.pools)
    else:
        yield _top_rules(market)
    yield from (_curve(market, worth) for worth in own)


def _fence_table(report: FenceReport) -> list[str]:
    rows = (
        [
            fence.pool,
            f"{fence.weight:.3g}",
            str(fence.held * report.unit_size),
            "idle" * fence.idle,
            *(f"{units * report.unit_size:.1f}" for units in (fence.busy, fence.waiting)),
            *(
                _values(fence.gain, fence.harm, fence.loss, fence.relief)
                if fence.tier > 0
                else [""] * 4
            ),
            percent(fence.learned),
        ]
        for fence in report.pools
    )
    values = (">Opening gains", ">harms", ">Closing costs", ">relieves")
    headings = ("Pool", ">Weight", ">Runs on", "Class", ">Uses", ">Waiting", *values, ">Learned")
    return table(headings, rows)


def _values(*values: float | None) -> list[str]:
    return ["" if value is None else f"{value:z.2f}" for value in values]


def _table(market: MarketReport) -> list[str]:
    def size(units: float, digits: int = 0) -> str:
        scaled = units * market.unit_size
        return f"{scaled:.{digits}f}" if market.resource == "cpu" else format_size(scaled)

    def row(worth: Worth) -> list[str]:
        is_cpu = market.resource == "cpu"
        return [
            worth.pool,
            size(worth.held),
            size(worth.busy, 1),
            size(worth.waiting, 1) if is_cpu else f"{worth.waiting:z.2f}",
            *_values(worth.gain, worth.loss),
            percent(worth.learned),
        ]

    headings = ("Pool", ">Has", ">Uses", ">Waiting", ">One more gains", ">One less costs")
    return table((*headings, ">Learned"), map(row, market.pools))


def _top_rules(market: MarketReport) -> list[str]:
    rows = [
        (worth.pool, percent(rule.strength), rule.condition)
        for worth in market.pools
        for rule in worth.rules[:1]
    ]
    return table(("Pool", ">Strength", "Strongest rule"), rows)


def _rules(worth: Worth, all_rules: bool) -> list[str]:
    fired = [rule for rule in worth.rules[:_MOST_RULES] if rule.strength >= _WEAKEST_RULE]
    rows = [
        (percent(rule.strength), f"{rule.output:z.2f}", rule.condition)
        for rule in (worth.rules if all_rules else fired)
    ]
    return table((">Strength", ">Output", f"Rules for {worth.pool}"), rows)


def _curve(market: MarketReport, worth: Worth) -> list[str]:
    """The units around what the pool has, which are the ones in play."""
    held, heading = worth.held, ">Growing to"
    if isinstance(worth, Fence):
        if worth.tier < 0:
            return []
        # Its curve counts the units that it has to itself.
        lighter = [
            one.held for one in market.pools if isinstance(one, Fence) and one.tier > worth.tier
        ]
        held, heading = max(held - max(lighter, default=0), 0), ">To itself"
    first = max(0, held - _CURVE_REACH)
    shown = worth.curve[first : held + _CURVE_REACH]
    tallest = max((*shown, 0.01))
    rows = [
        (
            amount(market, unit),
            "held" if unit <= held else " ",
            f"{value:z.2f}",
            "#" * round(_BAR_WIDTH * max(value, 0) / tallest) or " ",
        )
        for unit, value in enumerate(shown, first + 1)
    ]
    return table((heading, "", ">Is worth", ""), rows)
