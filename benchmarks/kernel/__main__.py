"""dra beside the kernel's own controls, in a guest whose clock counts instructions.

Needs root. The first time takes about two hours on two cores. Every run is kept, and only dra's
are made again when its code changes.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import guests
import suite
import tables
from scenarios import ALL, DEVELOPMENT, OVERLOADED, REPORTED


def main():
    parser = argparse.ArgumentParser("benchmarks/kernel", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(ALL)}")
    parser.add_argument("--development", action="store_true", help="the scenarios to tune on")
    parser.add_argument("--traces", type=Path, help="the folder of public traces")
    parser.add_argument("--guests", type=int, default=2, help="how many to run at once")
    parser.add_argument("--no-run", action="store_true", help="show only the runs already made")
    parser.add_argument("--plot", type=Path, help="draw the results into this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(ALL):
        parser.error(f"no scenario {', '.join(unknown)}")
    names = arguments.scenarios or [
        *(DEVELOPMENT if arguments.development else REPORTED | OVERLOADED)
    ]
    if lacking := [name for name in names if ALL[name].needs_traces and not arguments.traces]:
        print(f"Left out for lack of --traces: {', '.join(lacking)}")
    overloaded = [name for name in names if name in OVERLOADED]
    names = [name for name in names if name not in (*lacking, *overloaded)]

    boots = [*suite.boots(names), *([run] for run in suite.overloads(overloaded))]
    with ThreadPoolExecutor(arguments.guests) as pool:
        list(
            pool.map(
                partial(guests.make, traces=arguments.traces), [] if arguments.no_run else boots
            )
        )
    for kernel in suite.SEEDS if names else ():
        tables.show(names, kernel)
    tables.show_overloads(overloaded)
    if arguments.plot:
        import plot

        plot.draw(names, arguments.plot)


main()
