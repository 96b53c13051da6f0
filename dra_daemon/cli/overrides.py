"""`dra pause`, `resume`, `pin` and `unpin`"""

from pathlib import Path

import click

from dra_daemon.cli.options import complete_pool, config_option
from dra_daemon.cli.quantities import DURATION, SIZE


@click.command()
@click.argument("pool", required=False, shell_complete=complete_pool)
@config_option
def pause(pool: str | None, config_path: Path) -> None:
    """Stop moves for one pool, or for all.

    Allocations stay as they are, but a paused pool still gets emergency memory.
    """
    from dra_daemon.cli.connect import tell
    from dra_daemon.service.protocol import Pause

    tell(config_path, Pause(pool))


@click.command()
@click.argument("pool", required=False, shell_complete=complete_pool)
@config_option
def resume(pool: str | None, config_path: Path) -> None:
    """End a pause, or the dry-run that follows `dra restore`.

    It also takes back any setting that dra has left to a second writer.
    """
    from dra_daemon.cli.connect import tell
    from dra_daemon.service.protocol import Resume

    tell(config_path, Resume(pool))


@click.command()
@click.argument("pool", shell_complete=complete_pool)
@click.option("--cpus", type=click.IntRange(1, 1 << 20), metavar="N", help="Logical CPUs.")
@click.option("--memory", "memory_bytes", type=SIZE, help="A size, such as 8GiB.")
@click.option("--for", "duration_s", type=DURATION, help="Such as 30m.  [default: until unpinned]")
@config_option
def pin(
    pool: str,
    cpus: int | None,
    memory_bytes: int | None,
    duration_s: float | None,
    config_path: Path,
) -> None:
    """Hold a pool at a fixed size.

    The pin outranks the pool's own min and max, and replaces its earlier pin.
    """
    from dra_daemon.cli.connect import tell
    from dra_daemon.service.protocol import Pin

    if not (cpus or memory_bytes):
        raise click.UsageError("give --cpus, --memory or both")
    tell(config_path, Pin(pool, cpus, memory_bytes, duration_s))


@click.command()
@click.argument("pool", required=False, shell_complete=complete_pool)
@config_option
def unpin(pool: str | None, config_path: Path) -> None:
    """Remove one pool's pin, or all pins."""
    from dra_daemon.cli.connect import tell
    from dra_daemon.service.protocol import Unpin

    tell(config_path, Unpin(pool))
