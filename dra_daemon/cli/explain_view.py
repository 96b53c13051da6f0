"""An explanation as text."""

from dra_daemon.cli.layout import event_lines, heading_line, paragraph, percent, sections, table
from dra_daemon.service.protocol import Explanation, MarketReport, Worth
from dra_daemon.service.text import format_clock
from dra_daemon.service.verdicts import amount, verdicts
from dra_daemon.units import format_size

_MOST_RULES = 6
_WEAKEST_RULE = 0.005
_CURVE_REACH = 4
_BAR_WIDTH = 30


def render(explanation: Explanation, pool: str | None, all_rules: bool) -> str:
    moment = format_clock(explanation.time_s, with_date=True)
    blocks = [paragraph("", f"At {moment}: {explanation.mode}, policy {explanation.policy}")]
    for market in explanation.markets:
        own = [worth for worth in market.pools if worth.pool == pool]
        name = "CPU" if market.resource == "cpu" else "Memory"
        blocks.append([heading_line(f"{name}, in units of {amount(market, 1)}"), *_table(market)])
        reasons = [*verdicts(explanation, market, pool)]
        reasons += [f"{worth.pool}: {worth.note}" for worth in own or market.pools if worth.note]
        blocks.append([line for reason in reasons for line in paragraph("", reason)])
        if own or all_rules:
            blocks += [_rules(worth, all_rules) for worth in own or market.pools]
        else:
            blocks.append(_top_rules(market))
        blocks += [_curve(market, worth) for worth in own]
    moves = event_lines(explanation.moves, explanation.time_s)
    blocks.append([heading_line("Last moves"), *moves] if moves else ["No recent moves."])
    return sections(*blocks)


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
            size(worth.waiting, 1) if is_cpu else f"{worth.waiting:.2f}",
            *("" if value is None else f"{value:.2f}" for value in (worth.gain, worth.loss)),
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
        (percent(rule.strength), f"{rule.output:.2f}", rule.condition)
        for rule in (worth.rules if all_rules else fired)
    ]
    return table((">Strength", ">Output", f"Rules for {worth.pool}"), rows)


def _curve(market: MarketReport, worth: Worth) -> list[str]:
    """The units around what the pool has, which are the ones in play."""
    first = max(0, worth.held - _CURVE_REACH)
    shown = worth.curve[first : worth.held + _CURVE_REACH]
    tallest = max((*shown, 0.01))
    rows = [
        (
            amount(market, unit),
            "held" if unit <= worth.held else " ",
            f"{value:.2f}",
            "#" * round(_BAR_WIDTH * max(value, 0) / tallest) or " ",
        )
        for unit, value in enumerate(shown, first + 1)
    ]
    return table((">Growing to", "", ">Is worth", ""), rows)
