"""One policy on one scenario, through the loop that runs on real hosts."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.backends.interface import SetWeight, Wake
from dra_daemon.config.schema import Config
from dra_daemon.config.values import Seconds
from dra_daemon.control.look import Look
from dra_daemon.control.loop import Loop
from dra_daemon.errors import DraError
from dra_sim.backend import SimulatedBackend
from dra_sim.layout import Layout
from dra_sim.ledger import Allocation, Ledger
from dra_sim.parallel import in_parallel
from dra_sim.rules import Control, Rule, Unpartitioned, unpartitioned
from dra_sim.rules.table import rules, variants
from dra_sim.scenario import Scenario
from dra_sim.workload import WorkloadModel

Observers = Sequence[Callable[[Look], None]]
_DRAIN_S = 600
"""The backend keeps every step until it is sampled."""


class Result(Struct, frozen=True):
    """Means per second after warm-up."""

    policy: str
    cost: float
    waiting: float
    """Tasks, whatever their weight."""
    weighted_waiting: float
    transfers_per_second: float
    """Units that changed hands, each counted once."""
    looks_per_second: float
    writes_per_second: float
    waiting_by_pool: dict[str, float]
    variant: str
    """The rule that ran: for a family, its cheapest."""
    step_s: float
    allocations: Sequence[Allocation] = ()

    def timeline(self) -> Iterator[tuple[float, str, int, int]]:
        """Time, pool, CPUs and memory in bytes: every pool at the start, then each change."""
        shown: dict[str, tuple[int, int]] = {}
        for step, cpus, memory_bytes in self.allocations:
            for pool, held in zip(
                self.waiting_by_pool, zip(cpus, memory_bytes, strict=True), strict=True
            ):
                if shown.get(pool) != held:
                    shown[pool] = held
                    yield round(step * self.step_s, 6), pool, *held


def run(scenario: Scenario, policy: str | Rule, observers: Observers = ()) -> Result:
    """For a family of rules, such as `buffer`, the result is its cheapest variant's."""
    if isinstance(policy, Rule):
        return _run_rule(scenario, "custom", policy, observers)
    return cheapest(policy, [run_variant(scenario, name, observers) for name in variants(policy)])


def run_all(
    scenario: Scenario, policies: Sequence[str], processes: int | None = None
) -> list[Result]:
    names = variants_of(policies)
    jobs = [partial(run_variant, scenario, name) for name in names]
    return by_policy(policies, in_parallel(jobs, processes))


def variants_of(policies: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for policy in policies for name in variants(policy)))


def by_policy(policies: Sequence[str], results: Sequence[Result]) -> list[Result]:
    return [cheapest(p, [r for r in results if r.variant in variants(p)]) for p in policies]


def cheapest(policy: str, results: Sequence[Result]) -> Result:
    return replace(min(results, key=lambda result: result.cost), policy=policy)


def run_variant(
    scenario: Scenario, name: str, observers: Observers = (), progress: Observers = ()
) -> Result:
    rule = rules()[name]
    if isinstance(rule, Unpartitioned):
        return _run_unpartitioned(scenario, name, rule)
    if isinstance(rule, Control):
        return _run_control(scenario, name, rule)
    return _run_rule(scenario, name, rule, observers, progress)


def prepare(
    scenario: Scenario, rule: Rule, observers: Observers = (), progress: Observers = ()
) -> tuple[Loop, SimulatedBackend]:
    """For callers that want the loop itself. After `loop.run()`, `result_of` scores it.

    `progress` observers do without move events, whose wording takes a third of a run's time.
    """
    backend = SimulatedBackend(scenario=scenario, first_sample_s=1.0 if rule.slow else 0.0)
    loop = Loop(
        backend,
        _config_for(scenario, rule),
        policy=rule.factory,
        observers=[_stop_on_failure, *observers, *progress],
        tell_moves=bool(observers),
        rescue_memory=rule.kind == "own",
    )
    return loop, backend


def result_of(name: str, model: WorkloadModel, ledger: Ledger) -> Result:
    steps = model.steps - ledger.first_step
    seconds = steps * model.step_s
    by_pool, weighted = ledger.waiting()
    units, transfer_cost = ledger.transfers()
    return Result(
        name,
        weighted / steps + transfer_cost / seconds,
        float(by_pool.sum()) / steps,
        weighted / steps,
        units / seconds,
        ledger.looks / seconds,
        ledger.writes / seconds,
        dict(zip(model.pools, (by_pool / steps).tolist(), strict=True)),
        name,
        model.step_s,
        tuple(ledger.allocations),
    )


def _run_rule(
    scenario: Scenario, name: str, rule: Rule, observers: Observers, progress: Observers = ()
) -> Result:
    loop, backend = prepare(scenario, rule, observers, progress)
    loop.run()
    return result_of(name, backend.model, backend.ledger)


def _run_control(scenario: Scenario, name: str, rule: Control) -> Result:
    config = all_pools(scenario.with_simulation(speed=0.0).config, exclusive=False)
    backend = SimulatedBackend(scenario=scenario)
    host = backend.attach(config)
    if host.slots:
        raise DraError(f"{name} does not apply to `slots`, which cannot be shared; leave it out")
    pools = [pool.name for pool in host.pools if config.shares(pool.name)]
    weights = rule.kernel_weights([config.pool(pool).weight for pool in pools]) if pools else []
    for pool, weight in zip(pools, weights, strict=True):
        backend.overwrite(SetWeight(pool, weight))
    while backend.wait(backend.now_s() + _DRAIN_S, False, False) is not Wake.END:
        backend.sample()
    return replace(result_of(name, backend.model, backend.ledger), looks_per_second=0.0)


def _run_unpartitioned(scenario: Scenario, name: str, rule: Unpartitioned) -> Result:
    model = scenario.model()
    if not unpartitioned.applies_to(model):
        raise DraError(
            f"{name} applies only to CPU work that piles up, without whole_jobs; leave it out"
        )
    config = all_pools(scenario.config, exclusive=True)
    layout = Layout(config, model)
    ledger = Ledger(config, model, layout.cpu.unit_size, layout.block_bytes)
    everywhere = frozenset(range(layout.cpu.total * layout.cpu.unit_size))
    ledger.allocate(0, [everywhere] * len(model.pools), (0,) * len(model.pools))
    for backlog in rule.backlog(model, layout.cpu, ledger.prices):
        ledger.add_waiting(backlog * model.jobs_per_work)
    return result_of(name, model, ledger)


def all_pools(config: Config, *, exclusive: bool) -> Config:
    """The file with every pool exclusive, or with every pool sharing."""
    pools = {name: replace(pool, exclusive=None, pset=None) for name, pool in config.pools.items()}
    return replace(config, policy="dra", exclusive=exclusive, pools=pools)


def _config_for(scenario: Scenario, rule: Rule) -> Config:
    """The operator's file as it would act once live."""
    config = scenario.with_simulation(speed=0.0).config
    if rule.splits:
        config = all_pools(config, exclusive=True)
    config = replace(
        config,
        policy="static" if rule.starts_at_best_split else "dra",
        dry_run=False,
        learning=config.learning if rule.learning is None else rule.learning,
        pools={name: replace(pool, dry_run=False) for name, pool in config.pools.items()},
    )
    if rule.kind == "own":
        return config
    return replace(config, interval=Seconds(1), max_writes_per_second=math.inf)


def _stop_on_failure(look: Look) -> None:
    """On a host another rule stands in. Here that would pass its cost off as this policy's."""
    for event in look.events:
        if event.name == "policy_failed":
            raise DraError(
                f"a policy failed after {look.sample.time_s:g} simulated seconds. This is a bug; "
                f"please report it:\n{event.fields['traceback']}"
            )
