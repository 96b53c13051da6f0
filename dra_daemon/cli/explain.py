"""`dra explain`"""

from pathlib import Path

import click

from dra_daemon.cli.options import complete_pool, config_option, json_option
from dra_daemon.errors import DraError


@click.command()
@click.argument("pool", required=False, shell_complete=complete_pool)
@click.option("--at", metavar="TIME", help="A past moment, such as 03:07 or '2026-05-04 03:07'.")
@click.option("--rules", "all_rules", is_flag=True, help="List every rule, fired or not.")
@config_option
@json_option
def explain(
    pool: str | None, at: str | None, all_rules: bool, config_path: Path, as_json: bool
) -> None:
    """Show what a unit is worth to each pool, and why fences and units moved or stayed."""
    import msgspec

    from dra_daemon.cli.connect import print_json, runtime_dir_of
    from dra_daemon.cli.explain_view import render
    from dra_daemon.config.directories import find_state_dir
    from dra_daemon.config.wording import quoted, suggest
    from dra_daemon.service.client import ask, flush_history
    from dra_daemon.service.fence_verdicts import fence_verdicts
    from dra_daemon.service.protocol import Explain, Explanation
    from dra_daemon.service.verdicts import focused, verdicts

    runtime_dir = runtime_dir_of(config_path)
    if at is None:
        explanation = ask(runtime_dir, Explain(), Explanation)
    else:
        from dra_daemon.service.history.past import explanation_at, parse_moment

        try:
            moment_s = parse_moment(at)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--at") from None
        flush_history(runtime_dir)
        explanation = explanation_at(find_state_dir(config_path), moment_s, pool)

    pools = explanation.pool_names()
    if pool is not None and pool not in pools:
        raise DraError(f"no pool {quoted(pool)} is running. {suggest(pool, pools)}")
    explanation = focused(explanation, pool)
    if as_json:
        reasons: dict[str, list[str]] = {
            one.resource: [*verdicts(explanation, one, pool)] for one in explanation.markets
        }
        if explanation.fences:
            reasons["fences"] = [*fence_verdicts(explanation.mode, explanation.fences, pool)]
        print_json(msgspec.to_builtins(explanation) | {"verdicts": reasons})
    else:
        click.echo(render(explanation, pool, all_rules))
