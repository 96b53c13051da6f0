"""How every speed benchmark reports: a row of one Markdown table."""

HEADER = "| What | Measured | Reference | Target | |\n|---|--:|---|---|---|"


def show(what, value, unit, most=None, reference=""):
    """Without `most`, the figure has no target."""
    target = verdict = ""
    if most is not None:
        target, verdict = f"≤ {amount(most, unit)}", "met" if value <= most else "**missed**"
    print(f"| {what} | {amount(value, unit)} | {reference} | {target} | {verdict} |", flush=True)


def amount(value, unit):
    return f"{value:.0f} {unit}".strip() if abs(value) >= 100 else f"{value:.3g} {unit}".strip()
