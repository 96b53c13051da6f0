"""What a running daemon exposes, and what it keeps."""

import psutil

from support.daemon import eventually

COUNTING = """
import gc, sys
from dra_daemon.cli import main
from dra_daemon.control.loop import Loop
from dra_sim import ledger

# The simulated host keeps thousands of moves before it scores them.
ledger.BATCH_STEPS = 8

def run_in_parts(loop, duration_s, run=Loop.run):
    for _ in range(40):
        run(loop, duration_s / 40)
        gc.collect()
        sys.stderr.write(f"blocks {sys.getallocatedblocks()}\\n")

Loop.run = run_in_parts
main()
"""


def test_by_default_it_has_no_network_socket_and_starts_no_program(site):
    daemon = site.start()
    eventually(lambda: daemon.events("move"))
    process = psutil.Process(daemon.process.pid)
    assert process.net_connections("unix")
    assert not process.net_connections("inet")
    assert not process.children()
    assert process.cpu_times().children_user == 0


def test_its_memory_does_not_grow_with_looks_and_moves(site):
    site.write(log_moves="all", speed=0)
    daemon = site.run("--duration", "2400", python=("-c", COUNTING))
    blocks = [int(line.split()[1]) for line in daemon.lines if line.startswith("blocks")]
    # Batches of lessons and history fill and empty, but a leak would raise the least.
    warm, last = min(blocks[10:20]), min(blocks[30:])
    assert len(daemon.events("move")) > 200
    # One object kept for each look would be 1,200 or more.
    assert last - warm < 600
