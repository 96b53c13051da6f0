"""A report's story from a run of a scenario."""

from pathlib import Path

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.control.look import Look
from dra_sim.built_ins import scenario_named
from dra_sim.output import print_remarks
from dra_sim.report.story import Curve, Move, Outcome, Story
from dra_sim.rules import Rule, unpartitioned
from dra_sim.rules.table import rules, variants
from dra_sim.run import prepare, result_of, run_all

_RIVALS = {
    "static": "the best fixed split",
    "shared": "ideal weights with no split",
    "kernel-none": "no controls",
    "kernel-weights": "kernel weights",
    "kernel-idle": "weights with the lightest pool idle",
}


def story_of_simulation(source: str, seed: int, traces_dir: Path | None) -> Story:
    scenario = scenario_named(source, seed, traces_dir)
    print_remarks(scenario)
    policy = scenario.config.policy
    rule = rules()[policy]
    assert isinstance(rule, Rule)
    times: list[tuple[float, float]] = []
    rows: list[Floats] = []
    moves: list[Move] = []

    def record(look: Look) -> None:
        sample, memory = look.sample, look.sample.memory
        times.append((sample.time_s, sample.elapsed_s))
        row = np.full((6, len(look.pools)), np.nan)
        row[:3] = sample.cpu_busy, sample.cpu_waiting, list(map(len, sample.holdings.cpus))
        if memory:
            limits = [limit or np.nan for limit in sample.holdings.memory_limit_bytes]
            row[3:] = limits, memory.working_set_bytes, memory.waiting
        rows.append(row)
        moves.extend(Move(sample.time_s, e.message) for e in look.events if e.name == "move")

    loop, backend = prepare(scenario, rule, [record])
    loop.run()
    model, status = backend.model, loop.status()
    rivals = ["static", "shared"] if unpartitioned.applies_to(model) else ["static"]
    if scenario.shares:
        rivals = variants("kernel")
    results = [result_of(policy, model, backend.ledger), *run_all(scenario, rivals)]
    scored_s = (model.steps - backend.ledger.first_step) * model.step_s
    unit_sizes = {"cpu": status.cpus_per_unit, "memory": status.memory_block_bytes}
    time_s, elapsed_s = np.array(times).reshape(-1, 2).T
    tables = np.array(rows).reshape(-1, 6, len(model.pools)).transpose(1, 0, 2)
    return Story(
        title=scenario.name,
        note=f"A simulation with seed {seed}; costs leave out the warm-up. {scenario.note}",
        dated=False,
        dry_run=False,
        host_cpus=len(loop.host.cpus),
        pools=model.pools,
        weights=np.array([pool.weight for pool in status.pools]),
        exclusive=tuple(pool.exclusive for pool in status.pools),
        time_s=time_s,
        elapsed_s=elapsed_s,
        cpu_busy=tables[0],
        cpu_waiting=tables[1],
        cpus=tables[2],
        memory_limit_bytes=tables[3],
        memory_working_set_bytes=tables[4],
        memory_waiting=tables[5],
        moves=moves,
        curves=[
            Curve(
                value.pool, value.resource, unit_sizes[value.resource], value.curve, value.progress
            )
            for value in loop.explain()
            if value.curve
        ],
        outcomes=tuple(
            Outcome(name, result.cost, "simulated", scored_s)
            for name, result in zip(
                (policy, *map(_RIVALS.__getitem__, rivals)), results, strict=True
            )
        ),
        fixed_cpus=results[1].allocations[0].cpus if "static" in rivals else None,
    )
